"""What the compiler and the runtime agree on about a language model's GPU build. See docs/gpu-runtime.md."""

import numpy as np

# The values of `Build.calling_convention`.
RUNS_AND_CHOOSES = 1
"""An entry point runs the step, and gives each row's greedy token as one more, last result."""
RUNS = 2
"""An entry point runs the step."""
RECORDS = 3
"""An entry point records the step into a command buffer, which is one more, last argument."""

# The functions that are recorded before and after an entry point.
FEED = "feed"
SAMPLE = "sample"

# The functions that stand in for the parts of IREE's API that its Python bindings lack.
REUSABLE_COMMANDS = "reusable_commands"
BARRIER = "barrier"
SUBSPAN = "subspan"

NO_MASK = -1
ROW_SETTINGS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("log_min_p", np.float32),
        ("uniform", np.float32),
        ("mask_start", np.int32),
    ]
)
"""How `sample` picks a row's token. `mask_start` is the first word of its bitmask among the masks, or `NO_MASK`."""
SETTING_WORDS = ROW_SETTINGS.itemsize // 4
LEAST_WEIGHT = 1e-30
"""A token that is less likely than this, beside the likeliest, is never drawn."""
