"""Decides the format of each matrix, and replaces its products with the custom ops."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch.fx import Node

from qcompile.compiler.graph.nodes import STORED_NAME, argument, aten, insert, insert_op, is_op, operand, sizes
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops.experts import MixSlots, SortSlots
from qcompile.compiler.ops.matrices import (
    CodedEmbedding,
    CodedMatmul,
    Embedding,
    ExpertMatmul,
    FloatEmbedding,
    FloatMatmul,
    Matmul,
    QuantizedEmbedding,
    QuantizedMatmul,
)
from qcompile.compiler.ops.rows import BiasAdd, PermuteColumns, RoundToFp8
from qcompile.compiler.passes.fusion.cleanup import drop_identities
from qcompile.compiler.passes.matrix_uses import MatrixProduct, find_products
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.weights.codecs import FloatCodec, quantized_codec
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.compiler.weights.rounding import float_precision, torch_dtype
from qcompile.errors import InputError
from qcompile.runtime.artifact.formats import PRECISIONS, Precision, WeightFormat
from qcompile.runtime.artifact.recipe import Recipe, default_head

_SMALL_TENSOR_BYTES = 2**16
"""Nobody needs to be told that a smaller tensor stays in floats."""
_NAMES_SHOWN = 3
_FEWEST_QUANTIZED_CHANNELS = 128
"""A network's first, narrow convolutions have few weights. Rounding them gives ResNet-50 most of its error."""


def input_scale_name(weight: str) -> str:
    """Return the stored name of the scale that a matrix's fp8 activations are rounded with."""
    return weight.removesuffix("weight") + "input_scale"


def pack_weights(skeleton: Skeleton, recipe: Recipe, aliases: Mapping[str, str]) -> None:
    """Give each matrix its format, and each of its products a custom op.

    `aliases` has the stored name of each of the model's tensors.
    """
    drop_identities(skeleton.graph)
    _fold_offsets(skeleton)
    products = list(find_products(skeleton))
    packer = _Packer(skeleton, recipe, products, aliases)
    for product in products:
        product.node.replace_all_uses_with(packer.rewrite(product))
    skeleton.graph.eliminate_dead_code()
    packer.keep_float_copies()
    skeleton.stored |= packer.packed
    skeleton.prune()
    if PRECISIONS[recipe.precision].is_quantized:
        _announce_floats(skeleton, recipe, packer.chosen)


def _fold_offsets(skeleton: Skeleton) -> None:
    """Store 1 + weight, for the norms that are centred on zero."""
    for node in skeleton.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        weight = skeleton.parameter(operand(node))
        if not weight or weight.dtype != torch.float32 or len(weight.shape) != 1:
            continue
        if argument(node, "other") == 1 and not node.kwargs:
            shifted = weight.derived("+1", lambda tensor: tensor.float() + 1)
            node.replace_all_uses_with(skeleton.store(shifted, operand(node)))


@dataclass(frozen=True)
class _LogicalTensors:
    """The graph's arguments for one matrix, which the torch IR shows. Lowering makes one packed argument of them."""

    format: WeightFormat
    rhs: Node
    """The codes, or the weights if they are floats."""
    scale: Node | None = None
    zero_point: Node | None = None

    def matmul(self, rows: Node) -> Matmul[Node]:
        format = self.format
        if self.scale is None or self.zero_point is None:
            return FloatMatmul(lhs=rows, rhs=self.rhs)
        if not format.is_integer or format.sub_blocks:
            return CodedMatmul(
                lhs=rows, rhs=self.rhs, scale=self.scale, precision=format.precision, group_size=format.group_size
            )
        return QuantizedMatmul(
            lhs=rows,
            rhs=self.rhs,
            scale=self.scale,
            zero_point=self.zero_point,
            bit_width=format.bits,
            group_size=format.group_size,
        )

    def embedding(self, tokens: Node) -> Embedding[Node]:
        format = self.format
        if self.scale is None or self.zero_point is None:
            return FloatEmbedding(tokens=tokens, rhs=self.rhs)
        if not format.is_integer or format.sub_blocks:
            return CodedEmbedding(
                tokens=tokens, rhs=self.rhs, scale=self.scale, precision=format.precision, group_size=format.group_size
            )
        return QuantizedEmbedding(
            tokens=tokens,
            rhs=self.rhs,
            scale=self.scale,
            zero_point=self.zero_point,
            bit_width=format.bits,
            group_size=format.group_size,
        )


class _Packer:
    """Rewrites the products one by one, and declares each matrix when it is first used."""

    def __init__(
        self, skeleton: Skeleton, recipe: Recipe, products: Sequence[MatrixProduct], aliases: Mapping[str, str]
    ) -> None:
        self._skeleton = skeleton
        self._recipe = recipe
        self._product_nodes = {product.node for product in products}
        self._tensors: dict[str, _LogicalTensors] = {}
        self._declared: set[Node] = set()
        self.packed: dict[str, Parameter] = {}
        """The entries of the weights file for the matrices so far."""

        matrices = {product.weight.name: product.weight.name for product in products}
        matrix_aliases = {alias: stored for alias, stored in aliases.items() if stored in matrices}
        self.chosen = _chosen_precisions(matrices | matrix_aliases, recipe)
        """The precisions that `--layer` sets."""
        skeleton.pinned |= set(self.chosen)
        multiplied = {product.weight.name for product in products if not product.is_lookup}
        skeleton.ends |= set(matrices) - multiplied

    def rewrite(self, product: MatrixProduct) -> Node:
        """Insert the custom ops for a product, and return the node that takes its place."""
        node = product.node
        weight = self._pack(product)
        tensors = self._tensors[weight.name]
        if product.is_lookup:
            tokens = _cast(node, product.operand, torch.int32)
            result = insert_op(node, tensors.embedding(tokens))
        else:
            result = self._multiply(product, weight, tensors)
        return _cast(node, result, node.meta["val"].dtype)

    def keep_float_copies(self) -> None:
        """Also store in floats each packed matrix that the graph still uses in some other way."""
        for node in self._skeleton.placeholders:
            plain = self._skeleton.parameter(node)
            if plain and plain.name in self.packed and node.users and node not in self._declared:
                name = f"{plain.name}:float"
                node.meta[STORED_NAME] = name
                self._skeleton.stored[name] = replace(plain, name=name, imported=None)

    def _multiply(self, product: MatrixProduct, weight: Parameter, tensors: _LogicalTensors) -> Node:
        """Insert a matmul in f32, with what prepares its rows and with any bias."""
        node = product.node
        assert weight.matrix
        rows = _as_rows(node, _cast(node, product.operand, torch.float32))
        rows = self._in_stored_order(product, weight, rows)
        if self._rounds_activations(weight.name, weight.matrix):
            scale = Parameter.of(input_scale_name(weight.name), torch.tensor([torch.nan]))  # Calibration supplies it.
            rows = insert_op(node, RoundToFp8(rows=rows, scale=self._skeleton.store(scale, product.argument)))

        if weight.matrix.experts:
            result = insert_op(node, ExpertMatmul(lhs=rows, rhs=tensors.rhs, experts=operand(node, "experts")))
        else:
            result = insert_op(node, tensors.matmul(rows))

        if product.bias is not None:
            bias = _cast(node, product.bias, torch.float32)
            if sizes(bias) == weight.shape[:1]:
                result = insert_op(node, BiasAdd(rows=result, bias=bias))
            else:
                result = insert(node, aten.add.Tensor, result, bias)
        return _with_axes_of(node, result, product.operand)

    def _pack(self, product: MatrixProduct) -> Parameter:
        """Return the entry of the weights file that holds the product's matrix."""
        weight = product.weight
        if weight.name in self.packed and self.packed[weight.name].is_transposed != weight.is_transposed:
            weight = replace(weight, name=f"{weight.name}:transposed")
        if weight.name not in self.packed:
            *stack, outputs, inputs = weight.shape
            experts = stack[0] if stack else 0
            matrix = PackedMatrix(self._format(product), outputs=outputs, inputs=inputs, experts=experts)
            self.packed[weight.name] = replace(weight, matrix=matrix, dtype=torch.float32)
            self._tensors[weight.name] = self._logical_tensors(weight, matrix, product.argument)
        return self.packed[weight.name]

    def _format(self, product: MatrixProduct) -> WeightFormat:
        """Choose a matrix's format. One that the checkpoint has quantized keeps its own."""
        weight = product.weight
        recipe = self._recipe
        is_end = weight.name in self._skeleton.ends
        head = recipe.lm_head or (default_head(recipe.precision) if recipe.chooses_widths else None)
        default = head if is_end else recipe.precision
        if (channels := self._skeleton.convolutions.get(weight.name)) and PRECISIONS[recipe.precision].is_quantized:
            default = "int8" if channels >= _FEWEST_QUANTIZED_CHANNELS else "fp32"
        precision = self.chosen.get(weight.name, default)
        if weight.imported:
            imported = weight.imported.matrix.format
            if is_end and precision not in (None, imported.precision):
                raise InputError(
                    f"--lm-head {precision} contradicts the checkpoint's {imported.precision} {weight.name}. Drop it"
                )
            return imported
        is_convolution = len(sizes(product.argument) or ()) == 4
        is_delicate = is_convolution or self._chooses_experts(product.node)
        is_left_to_us = not is_end and weight.name not in self.chosen
        if precision is None or (is_left_to_us and (recipe.imported or is_delicate)):
            return WeightFormat(float_precision(weight.source().dtype))
        return recipe.format(precision, weight.shape[-1])

    def _chooses_experts(self, node: Node) -> bool:
        """Return whether a product is a router's, where a small error would choose other experts."""
        seen = set()
        waiting = list(node.users)
        while waiting:
            user = waiting.pop()
            if is_op(user, SortSlots):
                return True
            if user not in seen and user not in self._product_nodes and not is_op(user, MixSlots):
                seen.add(user)
                waiting += user.users
        return False

    def _logical_tensors(self, weight: Parameter, matrix: PackedMatrix, beside: Node) -> _LogicalTensors:
        """Declare the graph's arguments for a matrix, ahead of `beside`."""

        def declare(suffix: str, shape: tuple[int, ...], dtype: torch.dtype) -> Node:
            node = self._skeleton.declare(weight.name + suffix, shape, dtype, beside)
            self._declared.add(node)
            return node

        format = matrix.format
        if not format.is_quantized:
            dtype = torch_dtype(FloatCodec(format).column_number)
            return _LogicalTensors(format, rhs=declare("", weight.shape, dtype))
        per_group = (matrix.outputs, matrix.groups, 1)
        scale_dtype = torch_dtype(quantized_codec(format).scale_number)
        zero_point_dtype = torch.float16 if format.zero_point == "float" else torch.uint8
        return _LogicalTensors(
            format,
            rhs=declare("", weight.shape, torch.uint8),
            scale=declare(":scale", per_group, scale_dtype),
            zero_point=declare(":zero_point", per_group, zero_point_dtype),
        )

    def _in_stored_order(self, product: MatrixProduct, weight: Parameter, rows: Node) -> Node:
        """Reorder the inputs for a checkpoint with act-order. Matrices with the same order share one stored copy."""
        if not weight.imported or weight.imported.order is None:
            return rows
        name = weight.name.removesuffix("weight") + "input_order"
        order = Parameter.of(name, weight.imported.order.float(), is_constant=True)
        for stored_name, stored in self._skeleton.stored.items():
            if stored_name.endswith(".input_order") and torch.equal(stored.source(), order.source()):
                order = stored
                break
        stored_order = self._skeleton.store(order, product.argument)
        return insert_op(product.node, PermuteColumns(rows=rows, order=stored_order))

    def _rounds_activations(self, name: str, matrix: PackedMatrix) -> bool:
        """Return whether a matrix's inputs are rounded to fp8, which takes a calibrated scale."""
        is_calibrated = name not in self._skeleton.ends and not matrix.experts
        return bool(self._recipe.activations) and matrix.format.traits.kind == "minifloat" and is_calibrated


def _as_rows(before: Node, source: Node) -> Node:
    """Reshape a tensor to the two or three axes that the custom ops take."""
    rank = source.meta["val"].ndim
    if rank == 1:
        return insert(before, aten.unsqueeze.default, source, 0)
    if rank > 3:
        return insert(before, aten.flatten.using_ints, source, 0, -2)
    return source


def _with_axes_of(before: Node, result: Node, source: Node) -> Node:
    """Give a result the leading axes that `source` had before `_as_rows`."""
    leading = source.meta["val"].shape[:-1]
    if not leading:
        return insert(before, aten.squeeze.dim, result, 0)
    if len(leading) <= 2:
        return result
    restored: list[int | Node] = []
    for axis, size in enumerate(leading):
        if isinstance(size, int):
            restored.append(size)
        else:
            restored.append(insert(before, aten.sym_size.int, source, axis))
    return insert(before, aten.unflatten.int, result, 0, restored)


def _cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    """Return a tensor in that type. Tokens that the model widened from int32 are taken from before that."""
    is_widened = node.target == aten.to.dtype and argument(node, "dtype") == torch.int64
    if is_widened and operand(node).meta["val"].dtype == dtype == torch.int32:
        return operand(node)
    if node.meta["val"].dtype == dtype:
        return node
    return insert(before, aten.to.dtype, node, dtype)


def _chosen_precisions(stored_names: Mapping[str, str], recipe: Recipe) -> dict[str, Precision]:
    """Return the precision that `--layer` gives each matrix. A pattern matches whole parts of a dotted name."""
    chosen: dict[str, Precision] = {}
    for pattern, precision in recipe.layers:  # A later one wins.
        whole_parts = f"*.{pattern}.*"
        matched = [stored for name, stored in stored_names.items() if fnmatchcase(f".{name.lower()}.", whole_parts)]
        if not matched:
            example = list(stored_names)[1].removesuffix(".weight")
            raise InputError(
                f"--layer {pattern} matches no layer. Give parts of a name such as {example}, with * for any"
            )
        chosen |= dict.fromkeys(matched, precision)
    return chosen


def some_of(names: Sequence[str]) -> str:
    """List the first few names for a message, and count the rest."""
    shown = ", ".join(names[:_NAMES_SHOWN])
    others = len(names) - _NAMES_SHOWN
    return f"{shown} and {others} more" if others > 0 else shown


def _announce_floats(skeleton: Skeleton, recipe: Recipe, chosen: Mapping[str, Precision]) -> None:
    """Warn of the large tensors that stay in floats though the user did not ask for that."""

    def is_unasked_float(parameter: Parameter) -> bool:
        if recipe.lm_head and parameter.name in skeleton.ends:
            return False
        if parameter.matrix:
            return not parameter.matrix.format.is_quantized and parameter.name not in chosen
        return len(parameter.shape) > 1 and not parameter.is_constant and parameter.bytes >= _SMALL_TENSOR_BYTES

    floats = [name for name, parameter in skeleton.stored.items() if is_unasked_float(parameter)]
    if floats:
        why = ", as in the checkpoint" if recipe.imported else ""
        has_float_head = recipe.imported and skeleton.ends.intersection(floats)
        hint = ". --lm-head int8 makes the head smaller and faster" if has_float_head else ""
        logging.getLogger("qcompile").warning("left in floats%s: %s%s", why, some_of(floats), hint)
