"""Takes the codes and scales of a module's Brevitas layers, so that they are not quantized again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, wraps

import torch
from brevitas.nn import QuantLinear
from brevitas.quant_tensor import GroupwiseIntQuantTensor, IntQuantTensor, QuantTensor
from torch import Tensor, nn

from qcompile.compiler.weights.layout import PackedMatrix, QuantizedWeight
from qcompile.compiler.weights.rounding import in_groups
from qcompile.errors import ModelError
from qcompile.runtime.artifact.formats import PRECISIONS, Precision, WeightFormat, ZeroPoint


@dataclass(frozen=True)
class BrevitasCodes:
    """The quantized weight of one Brevitas layer, as a `Parameter` takes it in `imported`."""

    matrix: PackedMatrix
    weight: QuantizedWeight
    order = None

    def chunks(self) -> Iterator[QuantizedWeight]:
        yield self.weight


@torch.no_grad()
def freeze_brevitas_layers(module: nn.Module, run: Callable[[], object]) -> dict[str, BrevitasCodes]:
    """Give each quantized linear layer its rounded weights and bias as plain parameters, and return their codes.

    Its quantizers of activations stay. A bias's scale follows from its input's, so `run` first calls the module once.
    """
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, QuantLinear) and layer.weight_quant.is_quant_enabled
    }
    if not layers:
        return {}

    rounded_biases: dict[nn.Module, Tensor] = {}

    def record_bias(quantizer: nn.Module, inputs: object, bias: Tensor | QuantTensor) -> None:
        rounded_biases[quantizer] = _plain(bias)

    for layer in layers.values():
        layer.bias_quant.register_forward_hook(record_bias)
    run()

    codes = {}
    for name, layer in layers.items():
        quantized = layer.quant_weight()
        weight_name = f"{name}.weight" if name else "weight"
        codes[weight_name] = _codes(name or "the module", quantized)
        layer._parameters["weight"] = nn.Parameter(quantized.value.clone())
        if layer.bias is not None:
            bias = rounded_biases.get(layer.bias_quant, layer.bias)
            layer._parameters["bias"] = nn.Parameter(bias.clone())
        layer.forward = wraps(layer.forward)(partial(_frozen_forward, layer))
    return codes


def _plain(tensor: Tensor | QuantTensor) -> Tensor:
    """Return the float values of a tensor that Brevitas may have wrapped."""
    values: Tensor = tensor.value if isinstance(tensor, QuantTensor) else tensor
    return values


def _frozen_forward(layer: QuantLinear, inp: Tensor | QuantTensor) -> Tensor:
    """Run a layer whose weights are already rounded. `inp` is Brevitas' name, which a caller may use as a keyword."""
    rows = _plain(layer.input_quant(_plain(inp)))
    product = nn.functional.linear(rows, layer.weight, layer.bias)
    return _plain(layer.output_quant(product))


def _codes(name: str, quantized: QuantTensor) -> BrevitasCodes:
    """Express a Brevitas weight as unsigned codes of 4 or 8 bits with the same values."""
    values: Tensor = quantized.value.float()
    outputs, inputs = values.shape
    is_grouped = (
        isinstance(quantized, GroupwiseIntQuantTensor)
        and quantized.group_dim in (1, -1)
        and quantized.group_size % 8 == 0
    )
    is_per_row = isinstance(quantized, IntQuantTensor) and quantized.scale.shape[-1:] in ((), (1,))
    if not (is_grouped or is_per_row) or quantized.bit_width > 8:
        raise ModelError(
            f"{name} has a Brevitas quantizer that qcompile cannot store. Use integers of up to 8 bits, with a scale "
            "for the matrix, for each row, or for groups of a multiple of 8 inputs"
        )
    precision: Precision = "int4" if quantized.bit_width <= 4 else "int8"
    code_count = 2 ** PRECISIONS[precision].bits
    group_size = quantized.group_size if is_grouped else inputs

    scale = quantized.scale.float().expand(outputs, inputs)[:, ::group_size]
    zero_point = quantized.zero_point.float().expand(outputs, inputs)[:, ::group_size]
    unsigned_offset = code_count // 2 if quantized.signed else 0
    zero_point = zero_point + unsigned_offset
    zero_point_kind = _zero_point_kind(zero_point, code_count)
    if is_grouped:
        format = WeightFormat(precision, group_size, zero_point_kind, "fp32")
    else:
        format = WeightFormat.per_row(precision, inputs, zero_point_kind)

    codes = in_groups(values, format) / scale[..., None] + zero_point[..., None]
    codes = codes.round().clamp(0, code_count - 1).to(torch.uint8)
    weight = QuantizedWeight(
        codes=codes.numpy(), scale=scale.contiguous().numpy(), zero_point=zero_point.contiguous().numpy()
    )
    return BrevitasCodes(PackedMatrix(format, outputs, inputs), weight)


def _zero_point_kind(zero_point: Tensor, code_count: int) -> ZeroPoint:
    """Return the smallest way to store these zero points."""
    if (zero_point == code_count // 2).all():
        return "none"
    is_code = (zero_point == zero_point.round()) & (zero_point >= 0) & (zero_point < code_count)
    return "int" if is_code.all() else "float"
