"""Tensor types, and linalg ops on tensors written as einsum-like index letters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from qcompile.compiler.mlir.builder import F32, INDEX, Code, Index, Type, Value, comma_separated

Shape = tuple[int | None, ...]
"""A tensor's dimensions. None is one that is known only at run time."""


def shape_text(shape: Shape, element: Type) -> str:
    """Print a shape and its element type as MLIR does, such as `?x64xf32`."""
    dimensions = ["?" if size is None else str(size) for size in shape]
    return "x".join([*dimensions, str(element)])


def shape_of(sizes: Sequence[Index]) -> Shape:
    """Return the shape that has these sizes, with None for each that is a run-time value."""
    return tuple(size if isinstance(size, int) else None for size in sizes)


def dynamic_sizes(sizes: Sequence[Index]) -> list[Value]:
    """Return the sizes that are run-time values, which ops take as operands."""
    return [size for size in sizes if isinstance(size, Value)]


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    element: Type = F32

    def __str__(self) -> str:
        return f"tensor<{shape_text(self.shape, self.element)}>"

    def size(self, axis: int) -> int:
        """Return a dimension that must be known at compile time."""
        size = self.shape[axis]
        if size is None:
            raise ValueError(f"axis {axis} of {self} is not static")
        return size


@dataclass(frozen=True, eq=False)
class Tensor:
    """An SSA value of a tensor type."""

    code: Code
    name: str
    type: TensorType

    def __str__(self) -> str:
        return self.name

    @property
    def sizes(self) -> list[Index]:
        """The size of each dimension: a number where it is static, or else a newly emitted `tensor.dim`."""
        return [self._dim(axis) if size is None else size for axis, size in enumerate(self.type.shape)]

    def _dim(self, axis: int) -> Value:
        return self.code.value(f"tensor.dim {self}, {self.code.index(axis)} : {self.type}", INDEX)

    def at(self, *indices: Index) -> Value:
        """Extract the element at these indices."""
        text = f"tensor.extract {self}[{self.code.indices(indices)}] : {self.type}"
        return self.code.value(text, self.type.element)


def define_tensor(code: Code, op: str, type: TensorType) -> Tensor:
    """Emit an op whose one result is a tensor of this type."""
    return Tensor(code, code.define(op), type)


def function_text(name: str, arguments: Sequence[Tensor], results: Sequence[Tensor], attributes: str = "") -> str:
    """Print a private function whose body is the code that computed `results`."""
    signature = ", ".join(f"{argument}: {argument.type}" for argument in arguments)
    types = comma_separated(result.type for result in results)
    return (
        f"func.func private @{name}({signature}) -> ({types}) attributes {{{attributes}}} {{\n"
        f"{results[0].code}\n"
        f"return {comma_separated(results)} : {types}\n"
        "}\n"
    )


def empty(code: Code, sizes: Sequence[Index], element: Type = F32) -> Tensor:
    """Emit a tensor whose elements are undefined."""
    type = TensorType(shape_of(sizes), element)
    dynamic = comma_separated(dynamic_sizes(sizes))
    return define_tensor(code, f"tensor.empty({dynamic}) : {type}", type)


def filled(code: Code, sizes: Sequence[Index], number: float, element: Type = F32) -> Tensor:
    """Emit a tensor with `number` in every element."""
    target = empty(code, sizes, element)
    value = code.constant(number, element)
    text = f"linalg.fill ins({value} : {element}) outs({target} : {target.type}) -> {target.type}"
    return define_tensor(code, text, target.type)


def generic(equation: str, inputs: Sequence[Tensor], output: Tensor, body: Callable[..., Value]) -> Tensor:
    """Emit one `linalg.generic`, such as `generic("...k,nk->...n", [x, w], zeros, ...)`.

    `body` receives an element of each input, then the output's current element if a letter is summed over.
    """
    code = output.code
    operands = [*inputs, output]
    subscripts = _subscripts(equation, operands)
    parallel_loops = subscripts[-1]
    loops = list(dict.fromkeys(parallel_loops + "".join(subscripts)))
    is_reduction = len(loops) > len(parallel_loops)

    domain = comma_separated(loops)
    maps = ", ".join(f"affine_map<({domain}) -> ({comma_separated(letters)})>" for letters in subscripts)
    iterator_types = ", ".join('"parallel"' if letter in parallel_loops else '"reduction"' for letter in loops)
    input_types = comma_separated(tensor.type for tensor in inputs)
    ins = f"ins({comma_separated(inputs)} : {input_types})" if inputs else ""
    result = define_tensor(
        code,
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterator_types}]}} "
        f"{ins} outs({output} : {output.type}) {{",
        output.type,
    )

    elements = [Value(code, code.name(), operand.type.element) for operand in operands]
    block_arguments = ", ".join(f"{element}: {element.type}" for element in elements)
    code.emit(f"^bb0({block_arguments}):")
    body_arguments = elements if is_reduction else elements[:-1]
    value = body(*body_arguments)
    code.emit(f"linalg.yield {value} : {value.type}\n}} -> {output.type}")
    return result


def _subscripts(equation: str, operands: Sequence[Tensor]) -> list[str]:
    """Return each operand's index letters, with `...` spelt out in capitals."""
    terms = [term for term in equation.replace("->", ",").split(",") if term]
    subscripts = []
    for term, operand in zip(terms, operands, strict=True):
        named_axes = len(term.replace("...", ""))
        unnamed_axes = len(operand.type.shape) - named_axes
        subscripts.append(term.replace("...", "ABCDEFGH"[:unnamed_axes]))
    return subscripts


def loop_index(code: Code, position: int) -> Value:
    """Return the index of one loop of the enclosing `generic`: the output's letters first, then the summed ones."""
    return code.value(f"linalg.index {position} : index", INDEX)


def tabulate(code: Code, sizes: Sequence[Index], body: Callable[..., Value], element: Type = F32) -> Tensor:
    """Emit the tensor whose element at each index is `body(*index)`."""

    def element_at_loop_indices() -> Value:
        indices = [loop_index(code, axis) for axis in range(len(sizes))]
        return body(*indices)

    return generic("->...", [], empty(code, sizes, element), element_at_loop_indices)


def scatter(updates: Tensor, places: Tensor, target: Tensor) -> Tensor:
    """Write each update at its coordinates on the first axes. Upstream linalg cannot in place, so this is IREE's op."""
    scalar = target.type.element
    axes = list(range(places.type.size(1)))
    text = (
        f"iree_linalg_ext.scatter dimension_map = {axes} unique_indices(true) "
        f"ins({updates}, {places} : {updates.type}, {places.type}) outs({target} : {target.type}) {{\n"
        f"^bb0(%new: {scalar}, %old: {scalar}):\niree_linalg_ext.yield %new : {scalar}\n}} -> {target.type}"
    )
    return define_tensor(target.code, text, target.type)


@contextmanager
def tensor_loop(code: Code, count: Index, carry: list[Tensor]) -> Iterator[Value]:
    """Emit a loop that carries tensors, as `Code.loop` does values, and yield its index."""
    types = [tensor.type for tensor in carry]
    values = [Value(code, tensor.name, Type(str(tensor.type))) for tensor in carry]

    def as_tensors() -> list[Tensor]:
        return [Tensor(code, value.name, type) for value, type in zip(values, types, strict=True)]

    with code.loop(0, count, carry=values) as index:
        carry[:] = as_tensors()
        yield index
        values[:] = [Value(code, tensor.name, Type(str(tensor.type))) for tensor in carry]
    carry[:] = as_tensors()
