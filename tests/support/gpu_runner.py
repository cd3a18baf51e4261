"""Runs compiled GPU kernels and compares their results. It needs only the runtime's packages, so the GPU kit has it."""

from dataclasses import dataclass, field

import numpy as np

from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.runtime.devices.program import Program


@dataclass
class Script:
    """Calls on named arrays, and what some of their results must be."""

    arrays: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)
    """(function, operands, results)"""
    checks: list = field(default_factory=list)
    """(result, expected, tolerance), which is a share of the largest expected value"""

    def name(self, value):
        """Return the name of an array, which is kept on first use. A result's name is returned as it is."""
        if isinstance(value, str):
            return value
        name = next((name for name, array in self.arrays.items() if array is value), f"array{len(self.arrays)}")
        self.arrays[name] = value
        return name

    def call(self, function, *operands, results=1):
        """Add a call, and return the name of its result, or a list of names if it has several."""
        names = [f"{function}.{len(self.calls)}.{at}" for at in range(results)]
        self.calls.append((function, list(map(self.name, operands)), names))
        return names if results > 1 else names[0]

    def expect(self, result, expected, tolerance):
        self.checks.append((result, self.name(expected.astype(np.float32)), tolerance))


def run_script(device, vmfb, script):
    """Make the script's calls on `device`, and assert that its checks hold."""
    memory = GpuMemory(device)
    program = Program(device, vmfb)
    views = {}
    for function, operands, results in script.calls:
        for name in set(operands) - views.keys():
            views[name] = memory.view_of(np.ascontiguousarray(script.arrays[name]))
        found = program(function, [views[name] for name in operands], *range(len(results)))
        views.update(zip(results, found, strict=True))
    for result, name, tolerance in script.checks:
        expected = script.arrays[name]
        limit = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(memory.read(views[result]), expected, rtol=0, atol=limit, err_msg=result)
