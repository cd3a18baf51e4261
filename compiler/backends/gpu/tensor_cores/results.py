"""Shares a matmul's results among its blocks, and applies what follows each product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.warps import WarpKernel
from qcompile.compiler.backends.gpu.tensor_cores.weights import PanelReader
from qcompile.compiler.mlir.builder import F32, I32, I64, Value
from qcompile.compiler.mlir.functions import activate
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.weights.layout import PANEL, ceil_div


@dataclass(frozen=True)
class MatmulResult:
    """The result that a block works on. Results of one kind share their code, so these are values at run time."""

    kind: Output
    """Any one of that kind."""
    is_even: bool
    """Whether every width of that kind is."""
    block: Value
    """Among this result's blocks."""
    width: Value
    panels: Value
    """Of one expert, with their padding."""
    address: Value
    weights: list[Value]
    biases: list[Value | None]
    residual: Value | None

    @property
    def readers(self) -> list[PanelReader]:
        return [PanelReader(projection.matrix) for projection in self.kind.projections]

    def panel_addresses(self, panel: Value, expert: Value | None) -> list[Value]:
        """Where a panel starts, in each projection."""
        panel = expert * self.panels + panel if expert else panel
        return [ptx.advance(at, panel, each.panel_bytes) for at, each in zip(self.weights, self.readers, strict=True)]

    def read_biases(self, column: Value, count: int) -> list[list[Value]]:
        """For each projection, the biases of `count` neighbouring columns, or none."""
        return [self._read(bias, column, count) if bias else [] for bias in self.biases]

    def read_residual(self, row: Value, column: Value, count: int) -> list[Value]:
        return self._read(self._row_address(self.residual, row), column, count) if self.residual else []

    def write(
        self,
        row: Value,
        column: Value,
        is_wanted: Value,
        products: Sequence[Sequence[Value]],
        biases: Sequence[Sequence[Value]],
        residual: Sequence[Value],
    ) -> None:
        """Finish and store one column or two, given each projection's products. Those past the width are dropped."""
        sides = [_added(side, bias) for side, bias in zip(products, biases, strict=True)]
        values = sides[0]
        if self.kind.activation:
            values = [activate(self.kind.activation, value, ptx.exp, ptx.divide) for value in values]
        if len(sides) > 1:
            values = list(map(Value.__mul__, values, sides[1]))
        values = _added(values, residual)
        address = ptx.advance(self._row_address(self.address, row), column, 4)
        together = len(values) if self.is_even else 1
        for at in range(0, len(values), together):
            ptx.store(address, values[at : at + together], is_wanted & (column + at < self.width), 4 * at)

    def _row_address(self, start: Value, row: Value) -> Value:
        return ptx.advance(start, row.to(I64) * self.width.to(I64), 4)

    def _read(self, start: Value, column: Value, count: int) -> list[Value]:
        together = count if self.is_even else 1
        places = ((column + at).min(self.width - together) for at in range(0, count, together))
        addresses = (ptx.advance(start, place, 4) for place in places)
        return [value for address in addresses for value in ptx.load(address, 4 * together, type=F32)]


def _added(values: Sequence[Value], addends: Sequence[Value]) -> list[Value]:
    return list(map(Value.__add__, values, addends)) if addends else list(values)


def _kind(output: Output) -> Output:
    """The output without its width."""
    projections = (replace(each, matrix=replace(each.matrix, outputs=0)) for each in output.projections)
    return replace(output, projections=tuple(projections))


def count_blocks(outputs: Sequence[Output], panels_per_block: int) -> int:
    return sum(ceil_div(output.width, panels_per_block * PANEL) for output in outputs)


def block_results(
    kernel: WarpKernel, outputs: Sequence[Output], panels_per_block: int, block: Value
) -> Iterator[MatmulResult]:
    """Declare each output's weights, biases and residual, and then the results.

    Yields once for each kind of result, inside the branch that the blocks of that kind take.
    """
    operands = [_declare(kernel, output) for output in outputs]
    kinds: dict[Output, list[MatmulResult]] = {}
    for output, (weights, biases, residual) in zip(outputs, operands, strict=True):
        result = MatmulResult(
            kind=output,
            is_even=output.width % 2 == 0,
            block=block,
            width=kernel.integer(output.width),
            panels=kernel.integer(output.projections[0].matrix.panels),
            address=ptx.address_of(kernel.output_rows(output.width)),
            weights=weights,
            biases=biases,
            residual=residual,
        )
        kinds.setdefault(_kind(output), []).append(result)

    end = 0
    for results in kinds.values():
        start = end
        chosen = None
        for result in results:
            result = replace(result, block=block - end)
            chosen = _either(block < end, chosen, result) if chosen else result
            end += count_blocks([result.kind], panels_per_block)
        assert chosen
        if len(kinds) == 1:
            yield chosen
            return
        with kernel.code.when((block > start - 1) & (block < end)):
            yield chosen


def _declare(kernel: WarpKernel, output: Output) -> tuple[list[Value], list[Value | None], Value | None]:
    bias_type = TensorType((output.width,))
    weights = [ptx.address_of(kernel.input(each.matrix.type, I32)) for each in output.projections]
    biases = [ptx.address_of(kernel.input(bias_type)) if each.has_bias else None for each in output.projections]
    residual = ptx.address_of(kernel.input_rows(output.width)) if output.has_residual else None
    return weights, biases, residual


def _either(is_first: Value, first: MatmulResult, second: MatmulResult) -> MatmulResult:
    def optional(one: Value | None, other: Value | None) -> Value | None:
        return is_first.select(one, other) if one and other else None

    return MatmulResult(
        kind=first.kind,
        is_even=first.is_even and second.is_even,
        block=is_first.select(first.block, second.block),
        width=is_first.select(first.width, second.width),
        panels=is_first.select(first.panels, second.panels),
        address=is_first.select(first.address, second.address),
        weights=list(map(is_first.select, first.weights, second.weights)),
        biases=list(map(optional, first.biases, second.biases)),
        residual=optional(first.residual, second.residual),
    )
