"""Compiles a plain torch module with a dynamic batch, and loads it again as a machine without torch would."""

import numpy as np
import torch
from torch import nn

import qcompile

module = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 10))
batch = torch.export.Dim("batch")
compiled = qcompile.compile_module(module, (torch.randn(4, 256),), "int8", dynamic_shapes=({0: batch},))

rows = np.random.default_rng(0).standard_normal((100, 256), np.float32)
found, expected = qcompile.load(compiled.path)(rows), module(torch.from_numpy(rows)).detach().numpy()
print(f"relative error: {np.linalg.norm(found - expected) / np.linalg.norm(expected):.4f}")
