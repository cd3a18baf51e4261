"""How a matmul of several rows is cut into blocks and warps."""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.operands import RUN
from qcompile.compiler.backends.gpu.tensor_cores.activations import STEP
from qcompile.compiler.backends.gpu.tensor_cores.ptx import WARP
from qcompile.compiler.backends.gpu.tensor_cores.results import count_blocks
from qcompile.compiler.backends.gpu.tensor_cores.warps import MOST_SHARED_BYTES, MULTIPROCESSORS
from qcompile.compiler.backends.gpu.tensor_cores.weights import PanelReader
from qcompile.compiler.weights.layout import ceil_div

MMA_ROWS = 8
RUN_BYTES = 16
PREFILL_HEIGHT = 128

_LOW_PREFILL_HEIGHT = 64
_PANELS_PER_WARP = 2
_LEAST_INPUT_STAGES = 3
_USUAL_PREFILL_ROWS = 512
_USUAL_ACTIVE_EXPERTS = 8
_LOADING_REGISTERS = 48
_MOST_WEIGHT_STAGES = 3
"""A warp can wait for only a few sets of loads separately."""


@dataclass(frozen=True)
class Tiling:
    """A block has `height` rows, and `across` x `along` warps. In a *stage*, each warp multiplies one step."""

    height: int
    panels: int
    """Of each projection, in a warp: 1, 2 or 4."""
    across: int
    """Warps that have different outputs. A power of two."""
    along: int
    """Warps that have the same outputs, and share out the inputs. A power of two."""
    weight_stages: int
    """How many are in registers, or on their way there."""
    input_stages: int
    """How many are in shared memory, or on their way there."""

    @property
    def row_tiles(self) -> int:
        return self.height // MMA_ROWS

    @property
    def block_panels(self) -> int:
        return self.across * self.panels

    @property
    def stage_runs(self) -> int:
        return self.along * self.height * STEP // RUN

    def stages(self, steps: int) -> int:
        return ceil_div(steps, self.along)

    def shared_bytes(self, projections: int) -> int:
        """The inputs take it first, and then the sums of all but the first warp along."""
        sums = (self.along - 1) * self.block_panels * projections * self.row_tiles * WARP
        return max(self.input_stages * self.stage_runs, sums) * RUN_BYTES


def choose_tiling(outputs: Sequence[Output], height: int) -> Tiling:
    """Prefill gets lower tiles where a narrow matrix would leave its blocks few warps, or an expert has few rows."""
    tiling = _tiling(outputs, height)
    if height == PREFILL_HEIGHT and (tiling.across < 4 or outputs[0].projections[0].matrix.experts):
        return _tiling(outputs, _LOW_PREFILL_HEIGHT)
    return tiling


def _tiling(outputs: Sequence[Output], height: int) -> Tiling:
    """Prefill waits on arithmetic, and spends its registers on sums. Fewer rows wait on memory, so they get twice
    the warps, with more loads in flight.
    """
    readers = [[PanelReader(each.matrix) for each in output.projections] for output in outputs]
    steps = readers[0][0].steps
    projections = max(map(len, readers))
    step_registers = max(sum(reader.registers for reader in own) for own in readers)
    is_prefill = height >= _LOW_PREFILL_HEIGHT
    panels = _PANELS_PER_WARP // projections
    most_warps = 8 if is_prefill else 16

    row_tiles = _USUAL_PREFILL_ROWS // height if is_prefill else 1
    row_tiles = max(row_tiles, min(readers[0][0].matrix.experts, _USUAL_ACTIVE_EXPERTS))

    def time_with(across: int) -> int:
        """Waves of blocks, times a block's work. Reading the inputs costs it about what one more warp would."""
        return ceil_div(count_blocks(outputs, across * panels) * row_tiles, MULTIPROCESSORS) * (across + 1)

    across = min((8, 4, 2, 1), key=time_with)
    step_bytes = height * STEP // RUN * RUN_BYTES
    along = min(most_warps // across, MOST_SHARED_BYTES // (_LEAST_INPUT_STAGES * step_bytes), steps)
    along = 1 << along.bit_length() - 1
    if across * along > 8 and height > MMA_ROWS:  # So many warps would each have too few registers.
        if 2 * panels * step_registers <= _LOADING_REGISTERS:
            across //= 2
            panels *= 2
        else:
            along //= 2
    weight_stages = min(_LOADING_REGISTERS // (panels * step_registers), 1 if is_prefill else _MOST_WEIGHT_STAGES)
    stages = ceil_div(steps, along)
    weight_stages = max(1, min(weight_stages, stages))
    if 4 * (-stages % weight_stages) > stages and weight_stages > 2:  # The unrolled loop would run far past the end.
        weight_stages -= 1
    input_stages = min(max(weight_stages + 1, _LEAST_INPUT_STAGES), MOST_SHARED_BYTES // (along * step_bytes))
    return Tiling(height, panels, across, along, weight_stages, input_stages)
