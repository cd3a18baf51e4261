"""Runs a module's rewritten graph in torch: exactly, or with noise wherever a build may round."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx import Interpreter, Node

from qcompile.compiler.graph.nodes import STORED_NAME, as_op, aten, is_op, map_inputs, operand, stored_name
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops.attention import CacheWrite
from qcompile.compiler.ops.in_torch import run_target
from qcompile.compiler.ops.matrices import Matmul
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.weights.activation_groups import LARGEST_SUM_OF_EIGHT
from qcompile.compiler.weights.numbers import FLOAT_CODECS
from qcompile.compiler.weights.rounding import rounding_error, torch_dtype
from qcompile.runtime.artifact.formats import WeightFormat

_LEAST_NOISE = 1e-6
"""The least relative noise. It exceeds f32's rounding, for long sums and for approximations such as that of `exp`."""
_INT8_STEPS = 254
"""The steps from the negative of a row's peak to the peak. The peak over this is half a step."""
_SORTS = (aten.topk, aten.sort, aten.argsort)


class GraphRunner(Interpreter):
    """Runs a graph on one set of inputs, as often as asked.

    If `is_rounded`, the matrices have the values that the weights file holds, and their inputs get noise too.
    """

    def __init__(self, skeleton: Skeleton, inputs: Sequence[Tensor], *, is_rounded: bool) -> None:
        super().__init__(nn.Module(), graph=skeleton.graph)
        read = _as_stored if is_rounded else Parameter.values
        weights = {name: read(parameter) for name, parameter in skeleton.stored.items()}
        # Scales and zero points have no entry, and no op needs them here.
        self._weights = {
            node: weights.get(stored_name(node)) for node in skeleton.placeholders if STORED_NAME in node.meta
        }
        self._inputs = dict(zip(skeleton.inputs, inputs, strict=True))
        self._rounded_matrices = skeleton.matrices if is_rounded else {}
        self._generator = torch.Generator().manual_seed(0)
        self._noise = 0.0

    def results(self, noise: float = 0.0) -> Sequence[Tensor]:
        """Run the graph. A `noise` of 1 is about as much as a build's rounding adds, and each run draws it anew."""
        self._noise = noise
        results: Sequence[Tensor] = self.run()
        return results

    def run_node(self, node: Node) -> object:
        if node in self._weights:
            return self._weights[node]
        if node in self._inputs:
            return self._with_float_noise(self._inputs[node])
        if node.op != "call_function":
            return super().run_node(node)
        values = {source: self.env[source] for source in node.all_input_nodes}
        if self._noise:
            values |= self._noisy_operands(node)
        args, kwargs = map_inputs(node, values.__getitem__)
        result = run_target(node.target, args, kwargs)
        only_moves_values = getattr(node.target, "is_view", False) or is_op(node, CacheWrite)
        return result if only_moves_values else self._with_float_noise(result)

    def _draw(self, like: Tensor) -> Tensor:
        """Draw a number for each element of `like`, uniformly within plus or minus the noise."""
        return (torch.rand(like.shape, generator=self._generator) * 2 - 1) * self._noise

    def _with_float_noise(self, value: object) -> object:
        """Add the noise of float rounding. Whole numbers stay as they are, since they may be indices or flags."""
        if not (self._noise and isinstance(value, Tensor) and value.is_floating_point()):
            return value
        noisy = value * (1 + _relative_noise(value) * self._draw(value))
        return value.where(value == value.round(), noisy.to(value.dtype))

    def _noisy_operands(self, node: Node) -> dict[Node, Tensor]:
        """Return the operands to which this op adds noise of its own, with that noise."""
        if getattr(node.target, "overloadpacket", None) in _SORTS:
            items = operand(node)
            return {items: self._with_ties_broken(self.env[items])}
        matmul = as_op(node, Matmul)
        matrix = self._rounded_matrices.get(stored_name(matmul.rhs)) if matmul else None
        if matmul and matrix:
            return {matmul.lhs: self._with_activation_rounding(self.env[matmul.lhs], matrix.format)}
        return {}

    def _with_ties_broken(self, items: Tensor) -> Tensor:
        """Move floats a little, whole numbers too, since a sort may give equal items in any order."""
        if not items.is_floating_point():
            return items
        noise = (items.abs() + 1) * _relative_noise(items) * self._draw(items)
        return (items + noise).to(items.dtype)

    def _with_activation_rounding(self, rows: Tensor, format: WeightFormat) -> Tensor:
        """Add the noise with which a kernel rounds the rows that it multiplies by a matrix in `format`."""
        if format.is_quantized:  # A CPU rounds the rows to int8, and a GPU to 16 bits.
            half_step = rows.abs().amax(-1, keepdim=True) / _INT8_STEPS
            if format.bits == 8:  # The bounded form has coarser steps for a row without a peak.
                half_step = half_step.maximum(rows.abs().mean(-1, keepdim=True) * (8 / LARGEST_SUM_OF_EIGHT / 2))
            return rows + half_step * self._draw(rows)
        if format.bits == 16:
            return rows * (1 + torch.finfo(_float_dtype(format)).eps * self._draw(rows))
        return rows


def _as_stored(parameter: Parameter) -> Tensor:
    """Return the values that a parameter has once it is in the weights file."""
    values = parameter.values()
    if not parameter.matrix or parameter.imported:
        return values
    format = parameter.matrix.format
    if format.is_quantized:
        return values + rounding_error(values, format)
    return values.to(_float_dtype(format)).float()


def _float_dtype(format: WeightFormat) -> torch.dtype:
    return torch_dtype(FLOAT_CODECS[format.precision])


def _relative_noise(tensor: Tensor) -> float:
    return max(torch.finfo(tensor.dtype).eps, _LEAST_NOISE)
