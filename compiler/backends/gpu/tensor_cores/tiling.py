"""How a matmul of several rows is cut into blocks and warps."""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.products import first_matrix
from qcompile.compiler.backends.gpu.tensor_cores.activations import RUN_BYTES, RUNS_IN_STEP
from qcompile.compiler.backends.gpu.tensor_cores.ptx import WARP
from qcompile.compiler.backends.gpu.tensor_cores.results import count_blocks
from qcompile.compiler.backends.gpu.tensor_cores.warps import MOST_SHARED_BYTES, MULTIPROCESSORS
from qcompile.compiler.backends.gpu.tensor_cores.weights import PanelReader, step_registers
from qcompile.compiler.weights.layout import ceil_div

MMA_ROWS = 8
"""The rows of activations that one `mma` multiplies: a *row tile*."""
PREFILL_HEIGHT = 128

_LOW_PREFILL_HEIGHT = 64
_LEAST_PREFILL_WARPS_ACROSS = 4
_PANELS_PER_WARP = 2
"""The panels that a warp usually takes, over all of an output's projections."""
_MOST_WARPS = 16
_MOST_WARPS_WITH_MANY_SUMS = 8
"""The most warps that each have the registers for the accumulators of a tall block."""
_LEAST_INPUT_STAGES = 3
_USUAL_PREFILL_ROWS = 512
_USUAL_ACTIVE_EXPERTS = 8
_LOADING_REGISTERS = 48
"""The registers that a lane can spare for weights in flight."""
_MOST_WEIGHT_STAGES = 3
"""A warp can wait for only a few sets of loads separately."""


@dataclass(frozen=True)
class Tiling:
    """The shape of a block: `height` rows, and `across` x `along` warps. In a *stage*, a warp multiplies one step."""

    height: int
    panels: int
    """The panels of each projection that a warp takes: 1, 2 or 4."""
    across: int
    """How many warps have different outputs. A power of two."""
    along: int
    """How many warps have the same outputs, and share out the inputs (split-K). A power of two."""
    weight_stages: int
    """How many stages of weights are in registers, or on their way there."""
    input_stages: int
    """How many stages of activations are in shared memory, or on their way there."""

    @property
    def row_tiles(self) -> int:
        return self.height // MMA_ROWS

    @property
    def block_panels(self) -> int:
        """The panels of each projection that a block takes."""
        return self.across * self.panels

    @property
    def stage_runs(self) -> int:
        """The runs of activations that a block multiplies in one stage."""
        return self.along * self.height * RUNS_IN_STEP

    def stages(self, steps: int) -> int:
        """Return how many stages a block needs for a row of that many steps."""
        return ceil_div(steps, self.along)

    def shared_bytes(self, projections: int) -> int:
        """Return the size of a block's shared memory.

        It holds the activations first, and then the sums of all but the first warp along the inputs.
        """
        input_items = self.input_stages * self.stage_runs
        # A lane's four sums from one `mma` are as large as a run.
        sum_items = (self.along - 1) * self.block_panels * projections * self.row_tiles * WARP
        return max(input_items, sum_items) * RUN_BYTES


def choose_tiling(outputs: Sequence[Output], height: int) -> Tiling:
    """Choose the tiling for blocks of `height` rows.

    Prefill gets lower blocks where a narrow matrix would leave them few warps, or an expert has few rows.
    """
    tiling = _tiling(outputs, height)
    is_narrow = tiling.across < _LEAST_PREFILL_WARPS_ACROSS
    if height == PREFILL_HEIGHT and (is_narrow or first_matrix(outputs).experts):
        return _tiling(outputs, _LOW_PREFILL_HEIGHT)
    return tiling


def _tiling(outputs: Sequence[Output], height: int) -> Tiling:
    """Choose the tiling for exactly this height.

    Prefill waits on arithmetic, and spends its registers on sums. Fewer rows wait on memory, so they get twice
    the warps, with more loads in flight.
    """
    is_prefill = height >= _LOW_PREFILL_HEIGHT
    steps = PanelReader(first_matrix(outputs)).steps
    registers = step_registers(outputs)
    step_bytes = height * RUNS_IN_STEP * RUN_BYTES

    panels = _PANELS_PER_WARP // max(len(output.projections) for output in outputs)
    usual_row_blocks = _USUAL_PREFILL_ROWS // height if is_prefill else 1
    across = _fastest_warps_across(outputs, panels, usual_row_blocks)
    most_warps = _MOST_WARPS_WITH_MANY_SUMS if is_prefill else _MOST_WARPS
    most_along = min(most_warps // across, MOST_SHARED_BYTES // (_LEAST_INPUT_STAGES * step_bytes), steps)
    along = 1 << (most_along.bit_length() - 1)
    if across * along > _MOST_WARPS_WITH_MANY_SUMS and height > MMA_ROWS:
        if 2 * panels * registers <= _LOADING_REGISTERS:
            across //= 2
            panels *= 2
        else:
            along //= 2

    most_weight_stages = 1 if is_prefill else _MOST_WEIGHT_STAGES
    affordable_stages = min(_LOADING_REGISTERS // (panels * registers), most_weight_stages)
    weight_stages = _weight_stages(affordable_stages, stages=ceil_div(steps, along))
    wanted_input_stages = max(weight_stages + 1, _LEAST_INPUT_STAGES)
    input_stages = min(wanted_input_stages, MOST_SHARED_BYTES // (along * step_bytes))
    return Tiling(
        height=height, panels=panels, across=across, along=along, weight_stages=weight_stages, input_stages=input_stages
    )


def _fastest_warps_across(outputs: Sequence[Output], panels: int, row_blocks: int) -> int:
    """Return the number of warps with different outputs for which the whole grid should end soonest."""
    active_experts = min(first_matrix(outputs).experts, _USUAL_ACTIVE_EXPERTS)
    row_blocks = max(row_blocks, active_experts)

    def estimated_time(across: int) -> int:
        waves = ceil_div(count_blocks(outputs, across * panels) * row_blocks, MULTIPROCESSORS)
        return waves * (across + 1)  # Reading the inputs costs a block about what one more warp would.

    return min((8, 4, 2, 1), key=estimated_time)


def _weight_stages(affordable: int, stages: int) -> int:
    """Return how many of a row's stages of weights to keep in flight. The loop is unrolled that many times."""
    in_flight = max(1, min(affordable, stages))
    stages_past_the_end = -stages % in_flight
    if in_flight > 2 and stages_past_the_end > stages / 4:
        return in_flight - 1
    return in_flight
