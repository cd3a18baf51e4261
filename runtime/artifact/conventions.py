"""How the runtime calls a language model's entry points. docs/gpu-runtime.md describes each convention."""

# The values of `Build.calling_convention`.
RUNS_AND_CHOOSES = 1
"""An entry point runs the step. On a GPU it gives each row's greedy token as one more, last result."""
RUNS = 2
"""An entry point runs the step."""
RECORDS = 3
"""An entry point records the step into a command buffer, which is one more, last argument."""
RUNS_OR_RECORDS = 4
"""An entry point runs the step, and the function that `recorder_of` names records it."""

# The functions that stand in for the parts of IREE's API that its Python bindings lack.
REUSABLE_COMMANDS = "reusable_commands"
BARRIER = "barrier"
SUBSPAN = "subspan"

LIMIT_LOGITS = "limit_logits"
"""A function that a CPU build may have. Steps that are recorded after it compute only that many of a row's logits."""


def recorder_of(entry_point: str) -> str:
    """Return the name of the function that records an entry point's step, under `RUNS_OR_RECORDS`."""
    return f"record_{entry_point}"
