"""One dispatch on any target: an executable that IREE lowers as written, and the function that launches it."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from qcompile.compiler.mlir.builder import INDEX, Code, Index, Type, Value
from qcompile.compiler.mlir.tensors import Shape, Tensor, TensorType, function_text

_PURE = ("arith.", "vector.broadcast", "vector.bitcast", "vector.shuffle", "vector.extract", "llvm.bitcast")


class _KernelCode(Code):
    """Writes each pure op once. That halves a kernel, which hundreds of IREE's passes walk before any shrinks it."""

    def __init__(self) -> None:
        super().__init__()
        self._in_scope = ChainMap[str, str]()

    def define(self, op: str) -> str:
        if not op.startswith(_PURE):
            return super().define(op)
        if op not in self._in_scope and op.startswith("arith.constant"):
            self._in_scope.maps[-1][op] = name = self.name()
            self.lines.insert(0, f"{name} = {op}")
        elif op not in self._in_scope:
            self._in_scope[op] = super().define(op)
        return self._in_scope[op]

    @contextmanager
    def _region(self, head: str) -> Iterator[None]:
        self._in_scope = self._in_scope.new_child()
        with super()._region(head):
            yield
        self._in_scope = self._in_scope.parents


class Dispatch:
    """Declare the operands in order, then the results, then write the body into `code`.

    Every kernel works on rows. The first operand, and any other declared as rows, is a tensor whose leading
    dimensions are `leading`; the kernel sees them as one dimension of size `rows`.
    """

    def __init__(self, name: str, leading: Shape) -> None:
        self.name, self.leading = name, leading
        self.code = _KernelCode()
        self.host = Code()
        """The launcher's body."""
        self.rows = Value(self.code, "%rows", INDEX)
        self.attributes: list[str] = []
        """Of the kernel's function."""
        self._operands: list[Tensor] = []
        self._results: list[TensorType | Tensor] = []
        self._result_sizes: dict[int, Sequence[Index]] = {}
        self._sizes: list[tuple[Value, Value]] = []

    def add_operand(self, type: TensorType, *, updated: bool = False) -> Tensor:
        """Its binding in the kernel has the same name. If `updated`, it is also a result, changed in place."""
        self._operands.append(tensor := Tensor(self.host, f"%in{len(self._operands)}", type))
        if updated:
            self._results.append(tensor)
        return tensor

    def add_result(self, shape: Sequence[int], element: Type) -> str:
        """Rows of that shape. Returns their binding."""
        self._results.append(TensorType((*self.leading, *shape), element))
        return f"%out{len(self._results) - 1}"

    def add_sized_result(self, sizes: Sequence[Index], element: Type) -> str:
        """A result that is not rows, with sizes that the launcher knows. Returns its binding."""
        self._result_sizes[len(self._results)] = sizes
        self._results.append(TensorType(tuple(size if isinstance(size, int) else None for size in sizes), element))
        return f"%out{len(self._results) - 1}"

    def pass_size(self, size: Value, seen_as: Value | None = None) -> Value:
        """A number that the launcher knows, as the kernel sees it: as `seen_as`, if its code already uses that."""
        self._sizes.append((size, seen_as or Value(self.code, f"%size{len(self._sizes)}", INDEX)))
        return self._sizes[-1][1]

    def subspan(self, binding: str, type: str, sizes: Sequence[Index], start: Index = 0) -> str:
        start = self.code.index(start)
        return self.code.define(
            f"stream.binding.subspan {binding}[{start}] : !stream.binding -> {type}{_dynamic(sizes)}"
        )

    def workgroup(self, axis: int) -> Value:
        return self.code.value(f"stream.dispatch.workgroup.id[{axis}] : index", INDEX)

    def host_rows(self) -> Value:
        rows = self.host.index(1)
        for size in self._leading_sizes():
            rows *= size
        return rows

    def _leading_sizes(self) -> list[Index]:
        return self._operands[0].sizes[: len(self.leading)]

    def text(self, grid: Sequence[Index], translation: str = "") -> str:
        """The executable, and a function of the kernel's name that launches that many workgroups of it."""
        return self._executable(translation) + self._launcher([*grid, 1, 1][:3])

    def _executable(self, translation: str) -> str:
        arguments = [f"{operand}: !stream.binding" for operand in self._operands]
        arguments += ["%rows: index", *(f"{size}: index" for _, size in self._sizes)]
        arguments += [
            f"%out{at}: !stream.binding" for at, result in enumerate(self._results) if isinstance(result, TensorType)
        ]
        info = f"#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline {translation}>"
        return f"""
stream.executable private @{self.name}_kernel {{
  stream.executable.export public @{self.name} workgroups(%x: index, %y: index, %z: index) -> (index, index, index) {{
    stream.return %x, %y, %z : index, index, index
  }}
  builtin.module {{
    func.func @{self.name}({", ".join(arguments)}) attributes {{
      {", ".join([*self.attributes, f"translation_info = {info}"])}
    }} {{
{self.code}
      return
    }}
  }}
}}
"""

    def _launcher(self, grid: Sequence[Index]) -> str:
        host, leading = self.host, self._leading_sizes()
        sizes = [self.host_rows(), *(size for size, _ in self._sizes)]
        operands = ", ".join(map(str, [*self._operands, *sizes]))
        types = [f"{operand.type}{_dynamic(operand.sizes)}" for operand in self._operands]
        types += ["index"] * len(sizes)
        returned = [
            f"{result}{_dynamic(result.sizes if isinstance(result, Tensor) else self._result_sizes.get(at, leading))}"
            for at, result in enumerate(self._results)
        ]
        host.emit(
            f"%results:{len(returned)} = flow.dispatch @{self.name}_kernel::@{self.name}[{host.indices(grid)}]"
            f"({operands}) : ({', '.join(types)}) -> ({', '.join(returned)})"
        )
        results = [
            Tensor(host, f"%results#{at}", result.type if isinstance(result, Tensor) else result)
            for at, result in enumerate(self._results)
        ]
        return function_text(self.name, self._operands, results)


def _dynamic(sizes: Sequence[Index]) -> str:
    dynamic = ", ".join(str(size) for size in sizes if isinstance(size, Value))
    return f"{{{dynamic}}}" if dynamic else ""
