"""One dispatch on any target: an executable that IREE lowers as written, and the function that launches it."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from qcompile.compiler.mlir.builder import INDEX, Code, Index, Type, Value, comma_separated
from qcompile.compiler.mlir.tensors import Shape, Tensor, TensorType, dynamic_sizes, function_text, shape_of

_PURE_OPS = ("arith.", "vector.broadcast", "vector.bitcast", "vector.shuffle", "vector.extract", "llvm.bitcast")


class _KernelCode(Code):
    """A kernel's body, in which each pure op is written only once.

    That halves a kernel, which hundreds of IREE's passes walk before any shrinks it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._in_scope = ChainMap[str, str]()
        """The result's name for the text of each pure op, with one map for each open region, innermost first."""

    def define(self, op: str) -> str:
        if not op.startswith(_PURE_OPS):
            return super().define(op)
        if op in self._in_scope:
            return self._in_scope[op]
        if op.startswith("arith.constant"):
            # A constant goes to the top of the function, where every region sees it.
            name = self.name()
            self.lines.insert(0, f"{name} = {op}")
            self._in_scope.maps[-1][op] = name
        else:
            name = super().define(op)
            self._in_scope[op] = name
        return name

    @contextmanager
    def _region(self, head: str) -> Iterator[None]:
        self._in_scope = self._in_scope.new_child()
        with super()._region(head):
            yield
        self._in_scope = self._in_scope.parents


class _PassedSize(NamedTuple):
    """A number that the launcher passes to the kernel."""

    in_launcher: Value
    in_kernel: Value


class Dispatch:
    """Builds one kernel and its launcher.

    Declare the operands in order, then the results, then write the body into `code`.

    Every kernel works on rows. The first operand, and any other declared as rows, is a tensor whose leading
    dimensions are `leading`; the kernel sees them as one dimension of size `rows`.
    """

    def __init__(self, name: str, leading: Shape) -> None:
        self.name = name
        self.leading = leading
        self.code = _KernelCode()
        """The kernel's body."""
        self.host = Code()
        """The launcher's body."""
        self.rows = Value(self.code, "%rows", INDEX)
        """The number of rows, as the kernel sees it."""
        self.attributes: list[str] = []
        """The attributes of the kernel's function."""
        self._operands: list[Tensor] = []
        self._results: list[TensorType | Tensor] = []
        """The type of each new result, or the operand that is updated in place."""
        self._result_sizes: dict[int, Sequence[Index]] = {}
        """The sizes of each result that is not rows, by its position."""
        self._passed_sizes: list[_PassedSize] = []
        self.row_counter: Tensor | None = None
        """An operand whose first axis counts the rows of a batch of one, where the first operand's do not."""

    def add_operand(self, type: TensorType, *, updated: bool = False) -> Tensor:
        """Declare the next operand, and return the launcher's tensor. Its binding in the kernel has the same name.

        If `updated`, it is also a result, changed in place.
        """
        tensor = Tensor(self.host, f"%in{len(self._operands)}", type)
        self._operands.append(tensor)
        if updated:
            self._results.append(tensor)
        return tensor

    @property
    def last_operand(self) -> Tensor:
        """The launcher's tensor for the operand that was declared last."""
        return self._operands[-1]

    def add_result(self, shape: Sequence[int], element: Type) -> str:
        """Declare a result whose rows each have this shape, and return its binding."""
        self._results.append(TensorType((*self.leading, *shape), element))
        return f"%out{len(self._results) - 1}"

    def add_sized_result(self, sizes: Sequence[Index], element: Type) -> str:
        """Declare a result that is not rows, with sizes that the launcher knows, and return its binding."""
        self._result_sizes[len(self._results)] = sizes
        self._results.append(TensorType(shape_of(sizes), element))
        return f"%out{len(self._results) - 1}"

    def pass_size(self, size: Value, seen_as: Value | None = None) -> Value:
        """Pass a number from the launcher to the kernel, and return the kernel's value for it.

        Give `seen_as` if the kernel's code already uses a value for that number.
        """
        in_kernel = seen_as or Value(self.code, f"%size{len(self._passed_sizes)}", INDEX)
        self._passed_sizes.append(_PassedSize(in_launcher=size, in_kernel=in_kernel))
        return in_kernel

    def subspan(self, binding: str, type: str, sizes: Sequence[Index], start: Index = 0) -> str:
        """View a binding as `type`, from the byte offset `start`, and return the view's name."""
        start = self.code.index(start)
        return self.code.define(
            f"stream.binding.subspan {binding}[{start}] : !stream.binding -> {type}{_size_suffix(sizes)}"
        )

    def workgroup(self, axis: int) -> Value:
        """Return this workgroup's index along one axis of the grid."""
        return self.code.value(f"stream.dispatch.workgroup.id[{axis}] : index", INDEX)

    def host_rows(self) -> Value:
        """Compute the number of rows in the launcher."""
        rows = self.host.index(1)
        for size in self._leading_sizes():
            rows *= size
        return rows

    def _leading_sizes(self) -> list[Index]:
        if self.row_counter:
            return [1, self.row_counter.sizes[0]]
        return self._operands[0].sizes[: len(self.leading)]

    def text(self, grid: Sequence[Index], translation: str = "") -> str:
        """Print the executable, and a function of the kernel's name that launches `grid` workgroups of it."""
        grid_3d = [*grid, 1, 1][:3]
        return self._executable(translation) + self._launcher(grid_3d)

    def _executable(self, translation: str) -> str:
        arguments = [f"{operand}: !stream.binding" for operand in self._operands]
        arguments.append("%rows: index")
        arguments += [f"{size.in_kernel}: index" for size in self._passed_sizes]
        for position, result in enumerate(self._results):
            if isinstance(result, TensorType):
                arguments.append(f"%out{position}: !stream.binding")
        info = f"#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline {translation}>"
        attributes = [*self.attributes, f"translation_info = {info}"]
        return f"""
stream.executable private @{self.name}_kernel {{
  stream.executable.export public @{self.name} workgroups(%x: index, %y: index, %z: index) -> (index, index, index) {{
    stream.return %x, %y, %z : index, index, index
  }}
  builtin.module {{
    func.func @{self.name}({", ".join(arguments)}) attributes {{
      {", ".join(attributes)}
    }} {{
{self.code}
      return
    }}
  }}
}}
"""

    def _launcher(self, grid: Sequence[Index]) -> str:
        leading_sizes = self._leading_sizes()
        passed_sizes = [self.host_rows(), *(size.in_launcher for size in self._passed_sizes)]
        operands = comma_separated([*self._operands, *passed_sizes])
        operand_types = [f"{operand.type}{_size_suffix(operand.sizes)}" for operand in self._operands]
        operand_types += ["index"] * len(passed_sizes)

        result_types = []
        results = []
        for position, result in enumerate(self._results):
            sizes: Sequence[Index]
            if isinstance(result, Tensor):
                type = result.type
                sizes = result.sizes
            else:
                type = result
                sizes = self._result_sizes.get(position, leading_sizes)
            # An updated operand prints as its name, which ties the result to it.
            result_types.append(f"{result}{_size_suffix(sizes)}")
            results.append(Tensor(self.host, f"%results#{position}", type))

        workgroups = self.host.indices(grid)
        self.host.emit(
            f"%results:{len(results)} = flow.dispatch @{self.name}_kernel::@{self.name}[{workgroups}]"
            f"({operands}) : ({comma_separated(operand_types)}) -> ({comma_separated(result_types)})"
        )
        return function_text(self.name, self._operands, results)


def _size_suffix(sizes: Sequence[Index]) -> str:
    """Print the `{%a, %b}` that follows a type with dynamic dimensions in IREE's dialects, or nothing."""
    dynamic = comma_separated(dynamic_sizes(sizes))
    return f"{{{dynamic}}}" if dynamic else ""
