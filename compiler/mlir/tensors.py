"""Tensor types, and linalg ops on tensors written as einsum-like index letters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qcompile.compiler.mlir.builder import F32, INDEX, Code, Index, Type, Value

Shape = tuple[int | None, ...]
"""None is a dimension known only at run time."""


def shape_text(shape: Shape, element: Type) -> str:
    return "".join(f"{'?' if size is None else size}x" for size in shape) + str(element)


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    element: Type = F32

    def __str__(self) -> str:
        return f"tensor<{shape_text(self.shape, self.element)}>"

    def size(self, axis: int) -> int:
        """A dimension that must be known at compile time."""
        size = self.shape[axis]
        if size is None:
            raise ValueError(f"axis {axis} of {self} is not static")
        return size


@dataclass(frozen=True, eq=False)
class Tensor:
    code: Code
    name: str
    type: TensorType

    def __str__(self) -> str:
        return self.name

    @property
    def sizes(self) -> list[Index]:
        """Each dimension, as a number where it is static."""
        return [
            self.code.value(f"tensor.dim {self}, {self.code.index(axis)} : {self.type}", INDEX)
            if size is None
            else size
            for axis, size in enumerate(self.type.shape)
        ]

    def at(self, *indices: Index) -> Value:
        text = f"tensor.extract {self}[{self.code.indices(indices)}] : {self.type}"
        return self.code.value(text, self.type.element)


def define_tensor(code: Code, op: str, type: TensorType) -> Tensor:
    return Tensor(code, code.define(op), type)


def function_text(name: str, arguments: Sequence[Tensor], results: Sequence[Tensor], attributes: str = "") -> str:
    """A private function whose body is the code that computed `results`."""
    signature = ", ".join(f"{argument}: {argument.type}" for argument in arguments)
    types = ", ".join(str(result.type) for result in results)
    return (
        f"func.func private @{name}({signature}) -> ({types}) attributes {{{attributes}}} {{\n"
        f"{results[0].code}\nreturn {', '.join(map(str, results))} : {types}\n}}\n"
    )


def empty(code: Code, sizes: Sequence[Index], element: Type = F32) -> Tensor:
    type = TensorType(tuple(size if isinstance(size, int) else None for size in sizes), element)
    dynamic = ", ".join(str(size) for size in sizes if isinstance(size, Value))
    return define_tensor(code, f"tensor.empty({dynamic}) : {type}", type)


def filled(code: Code, sizes: Sequence[Index], number: float, element: Type = F32) -> Tensor:
    target, value = empty(code, sizes, element), code.constant(number, element)
    text = f"linalg.fill ins({value} : {element}) outs({target} : {target.type}) -> {target.type}"
    return define_tensor(code, text, target.type)


def generic(equation: str, inputs: Sequence[Tensor], output: Tensor, body: Callable[..., Value]) -> Tensor:
    """One `linalg.generic`, such as `generic("...k,nk->...n", [x, w], zeros, ...)`.

    `body` receives an element of each input, then the output's current element if a letter is summed over.
    """
    code, operands = output.code, [*inputs, output]
    terms = [term for term in equation.replace("->", ",").split(",") if term]
    terms = [
        term.replace("...", "ABCDEFGH"[: len(operand.type.shape) - len(term) + 3])
        for term, operand in zip(terms, operands, strict=True)
    ]
    letters = list(dict.fromkeys(terms[-1] + "".join(terms)))
    maps = ", ".join(f"affine_map<({', '.join(letters)}) -> ({', '.join(term)})>" for term in terms)
    kinds = ", ".join('"parallel"' if letter in terms[-1] else '"reduction"' for letter in letters)
    ins = f"ins({', '.join(map(str, inputs))} : {', '.join(str(x.type) for x in inputs)})" if inputs else ""
    result = define_tensor(
        code,
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
        f"{ins} outs({output} : {output.type}) {{",
        output.type,
    )
    elements = [Value(code, code.name(), operand.type.element) for operand in operands]
    code.emit(f"^bb0({', '.join(f'{element}: {element.type}' for element in elements)}):")
    value = body(*(elements if len(letters) > len(terms[-1]) else elements[:-1]))
    code.emit(f"linalg.yield {value} : {value.type}\n}} -> {output.type}")
    return result


def loop_index(code: Code, position: int) -> Value:
    """Inside `generic`: the index of a letter. The output's letters come first, then the summed ones."""
    return code.value(f"linalg.index {position} : index", INDEX)


def tabulate(code: Code, sizes: Sequence[Index], body: Callable[..., Value], element: Type = F32) -> Tensor:
    """The tensor whose element at each index is `body(*index)`."""
    return generic(
        "->...", [], empty(code, sizes, element), lambda: body(*(loop_index(code, at) for at in range(len(sizes))))
    )
