"""Shares a matmul's results among its blocks, and applies what follows each product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.warps import WarpKernel
from qcompile.compiler.backends.gpu.tensor_cores.weights import PanelReader
from qcompile.compiler.mlir.builder import F32, I32, I64, Value
from qcompile.compiler.mlir.functions import activate, times
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.weights.layout import PANEL, ceil_div


@dataclass(frozen=True)
class MatmulResult:
    """The result that a block works on, with the addresses of its operands.

    Results that differ only in their width, as q, k and v may, are of one *kind*. They share their code, so the
    fields that tell them apart are values at run time.
    """

    kind: Output
    """Any one output of that kind."""
    is_even: bool
    """Whether every width of that kind is even, so that two columns can be moved at once."""
    block: Value
    """This block's number among the blocks of this result."""
    width: Value
    panels: Value
    """The panels of a matrix, or of one expert's, with their padding."""
    address: Value
    weights: list[Value]
    biases: list[Value | None]
    residual: Value | None

    @property
    def readers(self) -> list[PanelReader]:
        """A reader for each projection's weights."""
        return [PanelReader(projection.matrix) for projection in self.kind.projections]

    def panel_addresses(self, panel: Value, expert: Value | None) -> list[Value]:
        """Return where a panel starts, in each projection."""
        if expert:
            panel = expert * self.panels + panel
        matrices = zip(self.weights, self.readers, strict=True)
        return [ptx.advance(start, panel, reader.panel_bytes) for start, reader in matrices]

    def read_biases(self, column: Value, count: int) -> list[list[Value]]:
        """Load each projection's biases for `count` neighbouring columns. One without a bias gets an empty list."""
        return [self._read(bias, column, count) if bias else [] for bias in self.biases]

    def read_residual(self, row: Value, column: Value, count: int) -> list[Value]:
        """Load a row's residual for `count` neighbouring columns, or nothing if there is no residual."""
        if not self.residual:
            return []
        return self._read(self._row_address(self.residual, row), column, count)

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
        biased = [_added(product, bias) for product, bias in zip(products, biases, strict=True)]
        values = biased[0]
        if self.kind.activation:
            values = [activate(self.kind.activation, value, ptx.exp, ptx.divide) for value in values]
        if len(biased) > 1:
            values = [gate * up for gate, up in zip(values, biased[1], strict=True)]
        values = _added([times(value, self.kind.factor) for value in values], residual)

        address = ptx.advance(self._row_address(self.address, row), column, ptx.WORD_BYTES)
        per_store = len(values) if self.is_even else 1
        for first in range(0, len(values), per_store):
            is_stored = is_wanted & (column + first < self.width)
            ptx.store(address, values[first : first + per_store], is_stored, offset=first * ptx.WORD_BYTES)

    def _row_address(self, start: Value, row: Value) -> Value:
        return ptx.advance(start, row.to(I64) * self.width.to(I64), ptx.WORD_BYTES)

    def _read(self, start: Value, column: Value, count: int) -> list[Value]:
        """Load `count` floats from a row. Past the width, the last ones are read again."""
        per_load = count if self.is_even else 1
        values = []
        for first in range(0, count, per_load):
            safe_column = (column + first).min(self.width - per_load)
            address = ptx.advance(start, safe_column, ptx.WORD_BYTES)
            values += ptx.load(address, per_load * ptx.WORD_BYTES, type=F32)
        return values


@dataclass(frozen=True)
class _OperandAddresses:
    """The addresses of one output's operands. Each projection has weights, and may have a bias."""

    weights: list[Value]
    biases: list[Value | None]
    residual: Value | None


def _added(values: Sequence[Value], addends: Sequence[Value]) -> list[Value]:
    """Add the addends to the values, if there are any."""
    if not addends:
        return list(values)
    return [value + addend for value, addend in zip(values, addends, strict=True)]


def _kind(output: Output) -> Output:
    """Return the output without its width."""
    projections = []
    for projection in output.projections:
        matrix = replace(projection.matrix, outputs=0)
        projections.append(replace(projection, matrix=matrix))
    return replace(output, projections=tuple(projections))


def count_blocks(outputs: Sequence[Output], panels_per_block: int) -> int:
    """Return how many blocks cover the widths of all the outputs."""
    return sum(ceil_div(output.width, panels_per_block * PANEL) for output in outputs)


def block_results(
    kernel: WarpKernel, outputs: Sequence[Output], panels_per_block: int, block: Value
) -> Iterator[MatmulResult]:
    """Declare each output's weights, biases and residual, and then the results.

    Yield once for each kind of result, inside the branch that the blocks of that kind take.
    """
    kinds = _declare_by_kind(kernel, outputs, block)
    end = 0
    for results in kinds:
        start = end
        chosen = None
        for result in results:
            candidate = replace(result, block=block - end)
            chosen = _either(block < end, chosen, candidate) if chosen else candidate
            end += count_blocks([result.kind], panels_per_block)
        assert chosen
        if len(kinds) == 1:
            yield chosen
            return
        with kernel.code.when((block > start - 1) & (block < end)):
            yield chosen


def _declare_by_kind(kernel: WarpKernel, outputs: Sequence[Output], block: Value) -> list[list[MatmulResult]]:
    """Declare all operands and then all results, and return the results in a list for each kind."""
    operands = [_declare_operands(kernel, output) for output in outputs]
    kinds: dict[Output, list[MatmulResult]] = {}
    for output, addresses in zip(outputs, operands, strict=True):
        result = MatmulResult(
            kind=output,
            is_even=output.width % 2 == 0,
            block=block,
            width=kernel.integer(output.width),
            panels=kernel.integer(output.projections[0].matrix.panels),
            address=ptx.address_of(kernel.output_rows(output.width)),
            weights=addresses.weights,
            biases=addresses.biases,
            residual=addresses.residual,
        )
        kinds.setdefault(_kind(output), []).append(result)
    return list(kinds.values())


def _declare_operands(kernel: WarpKernel, output: Output) -> _OperandAddresses:
    weights = [ptx.address_of(kernel.input(projection.matrix.type, I32)) for projection in output.projections]
    bias_type = TensorType((output.width,))
    biases = []
    for projection in output.projections:
        biases.append(ptx.address_of(kernel.input(bias_type)) if projection.has_bias else None)
    residual = ptx.address_of(kernel.input_rows(output.width)) if output.has_residual else None
    return _OperandAddresses(weights=weights, biases=biases, residual=residual)


def _either(is_first: Value, first: MatmulResult, second: MatmulResult) -> MatmulResult:
    """Select between two results of one kind, at run time."""

    def select_optional(one: Value | None, other: Value | None) -> Value | None:
        return is_first.select(one, other) if one and other else None

    return MatmulResult(
        kind=first.kind,
        is_even=first.is_even and second.is_even,
        block=is_first.select(first.block, second.block),
        width=is_first.select(first.width, second.width),
        panels=is_first.select(first.panels, second.panels),
        address=is_first.select(first.address, second.address),
        weights=list(map(is_first.select, first.weights, second.weights)),
        biases=list(map(select_optional, first.biases, second.biases)),
        residual=select_optional(first.residual, second.residual),
    )
