"""Intel's AMX: the tile instructions, and the request for permission to use them.

A tile register holds 16 rows of 64 bytes. One instruction multiplies 16 rows of 64 activations by a staged panel, and
gives the same integers as `vpdpbusd`. The instructions are inline assembly, which names its own registers.
"""

from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.panels import StagedPanel
from qcompile.compiler.mlir.builder import I8, I32, I64, Code, Index, Value, comma_separated
from qcompile.compiler.weights.layout import PANEL
from qcompile.runtime.devices.amx import ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA

TILE_ROWS = 16
TILE_PANELS = 4
"""How many panels are multiplied together. Each has a register for its sums."""

_ROW_BYTES = 64
_WORD_BYTES = 4
_SUM_REGISTERS = range(TILE_PANELS)
_ACTIVATION_REGISTERS = (4, 5)
_WEIGHT_REGISTERS = (6, 7)
"""Two take turns, so that one is loaded while the other is multiplied."""


def _assembly(code: Code, text: str, constraints: str, *operands: Value) -> Value | None:
    """Emit one instruction that may read or write any memory. It has a result if `constraints` starts with one."""
    types = comma_separated(operand.type for operand in operands)
    op = f'llvm.inline_asm has_side_effects "{text}", "{constraints}~{{memory}}" {comma_separated(operands)}'
    if constraints.startswith("="):
        return code.value(f"{op} : ({types}) -> {I64}", I64)
    code.emit(f"{op} : ({types}) -> ()")
    return None


def permission_initializer() -> str:
    """Return the IR that asks Linux for the tile registers as the module loads, and sets `@has_tiles` if it may.

    IREE never asks, and without permission a tile instruction kills the process.
    """
    code = Code()
    arguments = [code.constant(number, I64) for number in (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA)]
    error = _assembly(code, "syscall", "={rax},{rax},{rdi},{rsi},~{rcx},~{r11},", *arguments)
    assert error
    is_granted = error.equals(0).select(code.constant(1, I32), 0)
    return f"""
util.global private @has_tiles : index
stream.executable private @ask_for_tiles {{
  stream.executable.export public @ask_for_tiles workgroups() -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %one, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @ask_for_tiles(%binding: !stream.binding) attributes {{
      translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>
    }} {{
{code}
      %start = arith.constant 0 : index
      %answer = stream.binding.subspan %binding[%start] : !stream.binding -> memref<1xi32>
      memref.store {is_granted}, %answer[%start] : memref<1xi32>
      return
    }}
  }}
}}
util.initializer {{
  %first = arith.constant 0 : index
  %answer = flow.dispatch @ask_for_tiles::@ask_for_tiles() : () -> tensor<1xi32>
  %word = tensor.extract %answer[%first] : tensor<1xi32>
  %has_tiles = arith.index_cast %word : i32 to index
  util.global.store %has_tiles, @has_tiles : index
  util.return
}}
"""


class TileUnit:
    """Multiplies 16 rows by 4 staged panels over one group of inputs, through scratch memory.

    That memory has two halves, which tiles take in turn. So one tile's rows can be gathered, and another's results
    read, while a third is multiplied.
    """

    def __init__(self, kernel: CpuKernel, group_size: int) -> None:
        self._code = kernel.code
        self._group_size = group_size
        self._depth = min(group_size, _ROW_BYTES)
        """The number of inputs that one instruction takes."""
        self.is_permitted = kernel.read_global("has_tiles") > 0
        self._shapes = kernel.scratch(_ROW_BYTES, element=I8)
        self._rows = kernel.scratch(2, TILE_ROWS, group_size // _WORD_BYTES, element=I32)
        self._dots = kernel.scratch(2, TILE_PANELS, TILE_ROWS, PANEL, element=I32)

    def configure(self) -> None:
        """Give each register its shape. Another kernel may have left others."""
        sums = [(TILE_ROWS, _ROW_BYTES)] * len(_SUM_REGISTERS)
        activations = [(TILE_ROWS, self._depth)] * len(_ACTIVATION_REGISTERS)
        weights = [(self._depth // _WORD_BYTES, _ROW_BYTES)] * len(_WEIGHT_REGISTERS)
        shapes = [0] * _ROW_BYTES
        shapes[0] = 1  # The palette.
        for register, (rows, row_bytes) in enumerate([*sums, *activations, *weights]):
            shapes[16 + 2 * register] = row_bytes
            shapes[48 + register] = rows
        self._shapes.store([0], self._code.vector(shapes, I8))
        _assembly(self._code, "ldtilecfg ($0)", "r,", self._shapes.pointer([0]))

    def release(self) -> None:
        """Clear the registers, so that Linux need not save them when it switches threads."""
        _assembly(self._code, "tilerelease", "")

    def set_row(self, tile: Value, row: Value, codes: Value) -> None:
        """Store one row's activations for the nth tile."""
        self._rows.store([tile % 2, row, 0], codes)

    def multiply(self, tile: Value, panels: list[StagedPanel]) -> None:
        """Multiply the rows of the nth tile by the panels."""
        half = tile % 2
        for sums in _SUM_REGISTERS:
            _assembly(self._code, f"tilezero %tmm{sums}", "")
        for step in range(self._group_size // self._depth):
            first_quad = step * self._depth // _WORD_BYTES
            activations = _ACTIVATION_REGISTERS[step]
            self._load(activations, self._rows, [half, 0, first_quad])
            for sums, panel in zip(_SUM_REGISTERS, panels, strict=True):
                weights = _WEIGHT_REGISTERS[sums % 2]
                self._load(weights, panel.stage, panel.place_of_quad(first_quad))
                _assembly(self._code, f"tdpbsud %tmm{weights}, %tmm{activations}, %tmm{sums}", "")
        for sums in _SUM_REGISTERS:
            place = self._rows_at(self._dots, [half, sums, 0, 0])
            _assembly(self._code, f"tilestored %tmm{sums}, ($0,$1)", "r,r,", *place)

    def dots(self, tile: Value, row: Value) -> list[Value]:
        """Load one row's results in the nth tile: a vector of 16 i32 for each panel."""
        return [self._dots.load([tile % 2, panel, row, 0], PANEL) for panel in range(TILE_PANELS)]

    def _load(self, register: int, source: Buffer, start: list[Index]) -> None:
        _assembly(self._code, f"tileloadd ($0,$1), %tmm{register}", "r,r,", *self._rows_at(source, start))

    def _rows_at(self, memory: Buffer, start: list[Index]) -> tuple[Value, Value]:
        """Return the address of a tile's first row in scratch memory, and the bytes from one row to the next."""
        return memory.pointer(start), self._code.constant(memory.width * _WORD_BYTES, I64)
