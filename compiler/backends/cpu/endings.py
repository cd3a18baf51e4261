"""What a matmul kernel can do with its outputs besides writing them, so that no kernel of its own has to follow."""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.cpu.activations import RowWriter, Writer
from qcompile.compiler.backends.cpu.cache import CacheStore
from qcompile.compiler.backends.cpu.head import Head
from qcompile.compiler.backends.cpu.kernel import CpuKernel
from qcompile.compiler.backends.cpu.norms import NormStart
from qcompile.compiler.mlir.builder import Value
from qcompile.compiler.weights.activation_groups import RowForm


@dataclass(frozen=True)
class NextNorm:
    """Says that a kernel's only output also goes through `NormStart`, in this form."""

    form: RowForm

    def writer(self, kernel: CpuKernel, width: int) -> Writer:
        return _FloatsAndNormStart(kernel, width, self.form)


class _FloatsAndNormStart(NormStart):
    """The `Writer` for `NextNorm`. Its last result is the rows as they are."""

    def __init__(self, kernel: CpuKernel, width: int, form: RowForm) -> None:
        super().__init__(kernel, width, form)
        self._floats = RowWriter(kernel, width)

    def write(self, row: Value, column: Value, values: Value) -> None:
        super().write(row, column, values)
        self._floats.write(row, column, values)


Ending = CacheStore | NextNorm | Head | None
"""What a matmul kernel does with its outputs. With None it just writes each."""


def declare_writers(kernel: CpuKernel, outputs: Sequence[Output], ending: Ending) -> list[Writer]:
    """Declare the ending's operands and the kernel's results, and return a writer for each output."""
    if isinstance(ending, CacheStore):
        return ending.writers(kernel)
    if isinstance(ending, NextNorm):
        (output,) = outputs
        return [ending.writer(kernel, output.width)]
    return [RowWriter(kernel, output.width, output.form) for output in outputs]
