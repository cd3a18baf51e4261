"""Decides the format of each matrix, and replaces its products with the custom ops."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.fx import Node

from qcompile.compiler.graph.nodes import STORED_NAME, aten, insert, sizes
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops import definitions as ops
from qcompile.compiler.passes.fusion.cleanup import drop_identities
from qcompile.compiler.passes.matrix_uses import MatrixProduct, find_products
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.errors import InputError
from qcompile.runtime.artifact.formats import Precision, WeightFormat
from qcompile.runtime.artifact.recipe import Recipe

_FLOAT_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_FLOAT_PRECISIONS: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_SMALL = 2**14
"""Nobody needs to be told of a tensor of fewer numbers."""


def input_scale_name(weight: str) -> str:
    return weight.removesuffix("weight") + "input_scale"


def pack_weights(skeleton: Skeleton, recipe: Recipe, aliases: Mapping[str, str]) -> None:
    """`aliases` has the stored name of each of the model's tensors."""
    drop_identities(skeleton.graph)
    _fold_offsets(skeleton)
    packer = _Packer(skeleton, recipe, list(find_products(skeleton)), aliases)
    for product in packer.products:
        product.node.replace_all_uses_with(packer.call(product))
    skeleton.graph.eliminate_dead_code()
    for node in skeleton.placeholders:  # A matrix that is also used in some other way is needed in floats too.
        if (
            (plain := skeleton.parameter(node))
            and plain.name in packer.packed
            and node.users
            and node not in packer.own
        ):
            node.meta[STORED_NAME] = name = f"{plain.name}:float"
            skeleton.stored[name] = replace(plain, name=name, imported=None)
    skeleton.stored |= packer.packed
    skeleton.prune()
    if WeightFormat(recipe.precision).is_quantized:
        _announce_floats(skeleton, recipe, packer.chosen)


def _fold_offsets(skeleton: Skeleton) -> None:
    """1 + weight, in the norms that are centred on zero, is stored as such."""
    for node in skeleton.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        weight, offset = skeleton.parameter(node.args[0]), node.args[1]
        if weight and weight.dtype == torch.float32 and len(weight.shape) == 1 and offset == 1 and not node.kwargs:
            shifted = weight.derived("+1", lambda tensor: tensor.float() + 1)
            node.replace_all_uses_with(skeleton.store(shifted, node.all_input_nodes[0]))


class _Packer:
    def __init__(
        self, skeleton: Skeleton, recipe: Recipe, products: list[MatrixProduct], aliases: Mapping[str, str]
    ) -> None:
        self.skeleton, self.recipe, self.products = skeleton, recipe, products
        names = {product.weight.name: product.weight.name for product in products}
        self.chosen = _chosen_precisions(names | {name: own for name, own in aliases.items() if own in names}, recipe)
        self._multiplied = {product.weight.name for product in products if not product.is_lookup}
        self._stops = {product.node for product in products}
        self.packed: dict[str, Parameter] = {}
        self.own: set[Node] = set()
        self._tensors: dict[str, list[Node]] = {}
        skeleton.pinned |= skeleton.ends | set(self.chosen) | (set(names) - self._multiplied)

    def call(self, product: MatrixProduct) -> Any:
        node, operand, weight = product.node, product.operand, self._pack(product)
        assert weight.matrix
        format, tensors, dtype = weight.matrix.format, self._tensors[weight.name], node.meta["val"].dtype
        integer, coded, plain = ops.EMBEDDINGS if product.is_lookup else ops.MATMULS
        operand = _cast(node, operand, torch.int32 if product.is_lookup else torch.float32)
        if not product.is_lookup:
            operand = self._prepared(product, weight, _as_rows(node, operand))
        if weight.matrix.experts:
            result = insert(node, ops.expert_matmul, operand, tensors[0], node.args[2])
        elif format.is_integer:
            result = insert(node, integer, operand, *tensors, format.bits, format.group_size)
        elif format.is_quantized:
            result = insert(node, coded, operand, *tensors[:2], format.precision, format.group_size)
        else:
            result = insert(node, plain, operand, *tensors)
        if product.bias is not None:
            bias = _cast(node, product.bias, torch.float32)
            result = insert(node, ops.bias_add if sizes(bias) == weight.shape[:1] else aten.add.Tensor, result, bias)
        return _cast(node, result if product.is_lookup else _with_axes_of(node, result, product.operand), dtype)

    def _pack(self, product: MatrixProduct) -> Parameter:
        weight = product.weight
        if weight.name in self.packed and self.packed[weight.name].is_transposed != weight.is_transposed:
            weight = replace(weight, name=f"{weight.name}:transposed")
        if weight.name not in self.packed:
            *experts, outputs, inputs = weight.shape
            matrix = PackedMatrix(self._format(product), outputs, inputs, *experts)
            self.packed[weight.name] = replace(weight, matrix=matrix, dtype=torch.float32)
            self._tensors[weight.name] = self._logical_tensors(weight, matrix, product.argument)
        return self.packed[weight.name]

    def _format(self, product: MatrixProduct) -> WeightFormat:
        weight, recipe = product.weight, self.recipe
        is_end = weight.name in self.skeleton.ends or weight.name not in self._multiplied
        precision = self.chosen.get(weight.name, recipe.lm_head if is_end else recipe.precision)
        if weight.imported:
            own = weight.imported.matrix.format
            if is_end and precision not in (None, own.precision):
                raise InputError(
                    f"--lm-head {precision} contradicts the checkpoint's {own.precision} {weight.name}. Drop it"
                )
            return own
        is_delicate = self._routes(product.node) or len(sizes(product.argument) or ()) == 4
        if precision is None or (not is_end and weight.name not in self.chosen and (recipe.imported or is_delicate)):
            return WeightFormat(_FLOAT_PRECISIONS.get(weight.source().dtype, "fp32"))
        return recipe.format(precision, weight.shape[-1])

    def _routes(self, node: Node) -> bool:
        """Whether its result chooses the experts, where a small error would choose others."""
        seen, waiting = set(), list(node.users)
        while waiting:
            user = waiting.pop()
            if user.target == ops.sort_slots:
                return True
            if user not in seen and user not in self._stops and user.target != ops.mix_slots:
                seen.add(user)
                waiting += user.users
        return False

    def _logical_tensors(self, weight: Parameter, matrix: PackedMatrix, beside: Node) -> list[Node]:
        """The codes, scales and zero points that the torch IR shows. Lowering makes one packed argument of them."""
        format, groups = matrix.format, (matrix.outputs, matrix.format.is_quantized and matrix.groups, 1)
        tensors = [(weight.name, weight.shape, _FLOAT_DTYPES.get(format.precision, torch.uint8))]
        if format.is_quantized:
            point = torch.float16 if format.zero_point == "float" else torch.uint8
            tensors.append((f"{weight.name}:scale", groups, _FLOAT_DTYPES.get(format.scale_type, torch.float16)))
            tensors.append((f"{weight.name}:zero_point", groups, point))
        nodes = [self.skeleton.declare(*tensor, beside) for tensor in tensors]
        self.own.update(nodes)
        return nodes

    def _prepared(self, product: MatrixProduct, weight: Parameter, rows: Node) -> Node:
        """Reordered for a checkpoint with act-order, and rounded for fp8 activations."""
        skeleton, node, matrix = self.skeleton, product.node, weight.matrix
        assert matrix
        if weight.imported and weight.imported.order is not None:
            order = Parameter.of(
                weight.name.removesuffix("weight") + "input_order", weight.imported.order.float(), True
            )
            orders = (each for name, each in skeleton.stored.items() if name.endswith(".input_order"))
            twin = next((each for each in orders if torch.equal(each.source(), order.source())), order)
            rows = insert(node, ops.permute_columns, rows, skeleton.store(twin, product.argument))
        is_calibrated = weight.name not in skeleton.ends and not matrix.experts
        if self.recipe.activations and matrix.format.precision == "fp8" and is_calibrated:
            scale = Parameter.of(input_scale_name(weight.name), torch.tensor([torch.nan]))  # Calibration supplies it.
            rows = insert(node, ops.round_to_fp8, rows, skeleton.store(scale, product.argument))
        return rows


def _as_rows(before: Node, operand: Any) -> Any:
    """The custom ops take two axes or three."""
    rank = operand.meta["val"].ndim
    if rank == 1:
        return insert(before, aten.unsqueeze.default, operand, 0)
    return insert(before, aten.flatten.using_ints, operand, 0, -2) if rank > 3 else operand


def _with_axes_of(before: Node, result: Any, operand: Any) -> Any:
    """Undoes `_as_rows`."""
    leading = operand.meta["val"].shape[:-1]
    if len(leading) <= 2:
        return result if leading else insert(before, aten.squeeze.dim, result, 0)
    restored = [
        size if isinstance(size, int) else insert(before, aten.sym_size.int, operand, axis)
        for axis, size in enumerate(leading)
    ]
    return insert(before, aten.unflatten.int, result, 0, restored)


def _cast(before: Node, node: Any, dtype: torch.dtype) -> Any:
    is_widened = node.target == aten.to.dtype and node.args[1] == torch.int64
    if is_widened and node.args[0].meta["val"].dtype == dtype == torch.int32:
        return node.args[0]
    return node if node.meta["val"].dtype == dtype else insert(before, aten.to.dtype, node, dtype)


def _chosen_precisions(stored_names: Mapping[str, str], recipe: Recipe) -> dict[str, Precision]:
    """A pattern of --layer matches whole parts of a dotted name. A later one wins."""
    chosen: dict[str, Precision] = {}
    for pattern, precision in recipe.layers:
        matched = [
            stored for name, stored in stored_names.items() if fnmatchcase(f".{name.lower()}.", f"*.{pattern}.*")
        ]
        if not matched:
            example = list(stored_names)[1].removesuffix(".weight")
            raise InputError(
                f"--layer {pattern} matches no layer. Give parts of a name such as {example}, with * for any"
            )
        chosen |= dict.fromkeys(matched, precision)
    return chosen


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _announce_floats(skeleton: Skeleton, recipe: Recipe, chosen: Mapping[str, Precision]) -> None:
    def is_float(each: Parameter) -> bool:
        if each.matrix:
            return not each.matrix.format.is_quantized and each.name not in chosen
        return len(each.shape) > 1 and not each.is_constant and each.bytes >= 4 * _SMALL

    floats = [name for name, each in skeleton.stored.items() if is_float(each)]
    floats = [name for name in floats if not recipe.lm_head or name not in skeleton.ends]
    if floats:
        why = ", as in the checkpoint" if recipe.imported else ""
        hint = ". --lm-head int8 makes the head smaller and faster" if skeleton.ends.intersection(floats) else ""
        logging.getLogger("qcompile").warning("left in floats%s: %s%s", why, some_of(floats), hint)
