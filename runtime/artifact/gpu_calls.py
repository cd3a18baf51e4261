"""What the compiler and the runtime agree on about a language model's GPU build. See docs/gpu-runtime.md."""

import numpy as np

# The functions that are recorded before and after an entry point.
FEED = "feed"
SAMPLE = "sample"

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
