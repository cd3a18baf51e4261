"""Takes the codes and scales of a module's Brevitas layers, so that they are not quantized again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from brevitas.nn import QuantLinear
from brevitas.quant_tensor import GroupwiseIntQuantTensor, IntQuantTensor, QuantTensor
from torch import Tensor, nn

from qcompile.compiler.weights.layout import PackedMatrix, QuantizedWeight
from qcompile.compiler.weights.rounding import in_groups
from qcompile.errors import ModelError
from qcompile.runtime.artifact.formats import Precision, WeightFormat, ZeroPoint


@dataclass(frozen=True)
class BrevitasCodes:
    matrix: PackedMatrix
    weight: QuantizedWeight
    order = None

    def read(self) -> QuantizedWeight:
        return self.weight


@torch.no_grad()
def freeze_brevitas_layers(module: nn.Module, run: Callable[[], object]) -> dict[str, BrevitasCodes]:
    """Each quantized linear layer gets its rounded weights and bias as plain parameters.

    Its quantizers of activations stay. A bias's scale follows from its input's, so `run` first calls the module once.
    """
    found = ((name, each) for name, each in module.named_modules() if isinstance(each, QuantLinear))
    layers = {name: layer for name, layer in found if layer.weight_quant.is_quant_enabled}
    biases: dict[nn.Module, Tensor] = {}
    for layer in layers.values():
        layer.bias_quant.register_forward_hook(lambda own, _, bias: biases.update({own: _value(bias)}))
    if layers:
        run()
    codes = {}
    for name, layer in layers.items():
        quantized = layer.quant_weight()
        codes[f"{name}.weight".removeprefix(".")] = _codes(name or "the module", quantized)
        layer._parameters["weight"] = nn.Parameter(quantized.value.clone())
        if layer.bias is not None:
            layer._parameters["bias"] = nn.Parameter(biases.get(layer.bias_quant, layer.bias).clone())
        layer.forward = wraps(layer.forward)(partial(_frozen, layer))
    return codes


def _value(tensor: Any) -> Any:
    return tensor.value if isinstance(tensor, QuantTensor) else tensor


def _frozen(layer: Any, inp: Any) -> Any:
    rows = _value(layer.input_quant(_value(inp)))
    return _value(layer.output_quant(nn.functional.linear(rows, layer.weight, layer.bias)))


def _codes(name: str, quantized: Any) -> BrevitasCodes:
    values: Tensor = quantized.value.float()
    outputs, inputs = values.shape
    is_grouped = (
        isinstance(quantized, GroupwiseIntQuantTensor)
        and quantized.group_dim in (1, -1)
        and quantized.group_size % 8 == 0
    )
    is_by_rows = isinstance(quantized, IntQuantTensor) and quantized.scale.shape[-1:] in ((), (1,))
    if not (is_grouped or is_by_rows) or quantized.bit_width > 8:
        raise ModelError(
            f"{name} has a Brevitas quantizer that qcompile cannot store. Use integers of up to 8 bits, with a scale "
            "for the matrix, for each row, or for groups of a multiple of 8 inputs"
        )
    bits, size = (4 if quantized.bit_width <= 4 else 8), quantized.group_size if is_grouped else inputs
    scale, point = (each.float().expand(outputs, inputs)[:, ::size] for each in (quantized.scale, quantized.zero_point))
    middle = 2 ** (bits - 1)
    point = point + middle * bool(quantized.signed)
    is_whole = bool(((point == point.round()) & (point >= 0) & (point < 2 * middle)).all())
    zero_point: ZeroPoint = "none" if (point == middle).all() else "int" if is_whole else "float"
    precision: Precision = "int4" if bits == 4 else "int8"
    format = (
        WeightFormat(precision, size, zero_point, "fp32")
        if is_grouped
        else WeightFormat.per_row(precision, inputs, zero_point)
    )
    codes = (in_groups(values, format) / scale[..., None] + point[..., None]).round().clamp(0, 2 * middle - 1)
    weight = QuantizedWeight(codes.to(torch.uint8).numpy(), scale.contiguous().numpy(), point.contiguous().numpy())
    return BrevitasCodes(PackedMatrix(format, outputs, inputs), weight)
