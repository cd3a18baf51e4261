"""What the compiler and the runtime agree on about the function with which a CPU build samples tokens."""

import numpy as np

from qcompile.runtime.artifact.gpu_calls import LEAST_WEIGHT

PICK = "pick"
"""It takes logits `[rows, vocabulary]` and `PICK_SETTINGS`, and gives `PICKS`. Those two are rows of 32-bit words."""

PICK_SETTINGS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("log_min_p", np.float32),
        ("uniform", np.float32),
        ("vocabulary", np.int32),
    ]
)
"""How to pick a row's token, from among the first `vocabulary`."""
PICK_SETTING_WORDS = PICK_SETTINGS.itemsize // 4

PICKS = np.dtype([("token", np.int32), ("probability", np.float32)])
"""A row's token, and its probability at that temperature before any filter."""
PICK_WORDS = PICKS.itemsize // 4

WEIGHT_FLOORS = (3e-4, 3e-6, LEAST_WEIGHT)
"""The floors that a sampler tries in turn. Nearly always, the few tokens above the first or second decide the filters.

A token's weight is its probability divided by that of the likeliest token.
"""
