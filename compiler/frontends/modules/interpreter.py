"""Runs a module's rewritten graph in torch: exactly, or with noise wherever a build may round."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Interpreter, Node
from torch.nn import functional

from qcompile.compiler.graph.nodes import STORED_NAME, aten, stored_name
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops import definitions as ops
from qcompile.compiler.ops.in_torch import ROW_OPS
from qcompile.compiler.passes.fusion.attention import MASKED
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.weights.rounding import rounding_error

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_LEAST_NOISE = 1e-6
"""Relative to a value. It is more than f32's rounding, for long sums and for approximations such as that of `exp`."""
_SORTS = (aten.topk, aten.sort, aten.argsort)


def _attention(query: Tensor, cache: list[Tensor], last_seen: Tensor, *settings: Any) -> Tensor:
    """As `fuse_dense_attention` calls it: on a batch of whole sequences."""
    _, _, _, head_size, _, scale, _, _, bias = settings
    batch, length, _ = query.shape
    mask = torch.arange(length) <= last_seen.reshape(batch, length, 1)
    if bias is not None:
        bias = bias[..., :length]
        mask = bias.where(mask & (bias > MASKED / 2), -torch.inf)
    queries, keys, values = (torch.unflatten(each, 2, (-1, head_size)).transpose(1, 2) for each in (query, *cache))
    mixed = functional.scaled_dot_product_attention(queries, keys, values, mask[:, None], scale=scale, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


_OPS: dict[Any, Callable[..., Any]] = {
    **ROW_OPS,
    **dict.fromkeys(ops.MATMULS, lambda rows, weight, *_: functional.linear(rows, weight)),
    ops.cache_write: lambda cache, key, value, *_: [key, value],
    ops.paged_attention: _attention,
}


def _as_stored(parameter: Parameter) -> Tensor:
    values = parameter.values()
    if not parameter.matrix or parameter.imported:
        return values
    format = parameter.matrix.format
    if format.is_quantized:
        return values + rounding_error(values, format)
    return values.to(_HALVES.get(format.precision, torch.float32)).float()


class GraphRunner(Interpreter):
    def __init__(self, skeleton: Skeleton, inputs: Sequence[Tensor], *, is_rounded: bool) -> None:
        """If `is_rounded`, the matrices have the values that the weights file holds, and their inputs get noise too."""
        super().__init__(nn.Module(), graph=skeleton.graph)
        read = _as_stored if is_rounded else Parameter.values
        weights = {name: read(each) for name, each in skeleton.stored.items()}
        # Scales and zero points have no entry, and no op needs them here.
        self._values = {
            node: weights.get(stored_name(node)) for node in skeleton.placeholders if STORED_NAME in node.meta
        }
        self._values.update(zip(skeleton.inputs, inputs, strict=True))
        self._rounded_matrices = skeleton.matrices if is_rounded else {}
        self._generator = torch.Generator().manual_seed(0)
        self._noise = 0.0

    def results(self, noise: float = 0.0) -> Sequence[Tensor]:
        """A `noise` of 1 is about as much as a build's rounding adds. Each run draws it anew."""
        self._noise = noise
        results: Sequence[Tensor] = self.run()
        return results

    def run_node(self, node: Node) -> Any:
        if node.op == "placeholder":
            return self._values[node] if STORED_NAME in node.meta else self._with_float_noise(self._values[node])
        if node.op != "call_function":
            return super().run_node(node)
        given: tuple[tuple[Any, ...], Mapping[str, Any]] = self.fetch_args_kwargs_from_env(node)
        arguments, keywords = given
        if self._noise and arguments:
            arguments = (self._first_operand(node, arguments[0]), *arguments[1:])
        result = _OPS.get(node.target, node.target)(*arguments, **keywords)  # type: ignore[operator]
        return result if getattr(node.target, "is_view", False) else self._with_float_noise(result)

    def _draw(self, like: Tensor) -> Tensor:
        return (torch.rand(like.shape, generator=self._generator) * 2 - 1) * self._noise

    def _with_float_noise(self, value: Any) -> Any:
        """Whole numbers stay as they are, since they may be indices or flags."""
        if not (self._noise and isinstance(value, Tensor) and value.is_floating_point()):
            return value
        step = max(torch.finfo(value.dtype).eps, _LEAST_NOISE)
        return value.where(value == value.round(), (value * (1 + step * self._draw(value))).to(value.dtype))

    def _first_operand(self, node: Node, operand: Any) -> Any:
        """With the noise that this op adds to it."""
        if getattr(node.target, "overloadpacket", None) in _SORTS:  # Equal items may come in any order.
            if operand.is_floating_point():
                step = max(torch.finfo(operand.dtype).eps, _LEAST_NOISE)
                return (operand + (operand.abs() + 1) * step * self._draw(operand)).to(operand.dtype)
        elif node.target in ops.MATMULS and (matrix := self._rounded_matrices.get(stored_name(node.args[1]))):
            if matrix.format.is_quantized:  # A CPU rounds the rows to int8, and a GPU to 16 bits.
                return operand + operand.abs().amax(-1, keepdim=True) / 254 * self._draw(operand)
            if half := _HALVES.get(matrix.format.precision):
                return operand * (1 + torch.finfo(half).eps * self._draw(operand))
        return operand
