"""Round-to-nearest quantization per group, with Brevitas' statistics and integer quantizer.

These are the parts that Brevitas' `ShiftedUint8WeightGroupQuantFloat` is assembled from. They are used
directly so that each scale is rounded to its stored type before the codes are chosen.
"""

import torch
from brevitas.core.quant import IntQuant
from brevitas.core.stats import AbsMax, AbsMinMax, NegativeMinOrZero
from torch import Tensor, nn

from qcompile.compiler.layout import QuantizedWeight
from qcompile.runtime.formats import WeightFormat

_SMALLEST_F16 = 2.0**-24


def _stored_scale(exact: Tensor) -> Tensor:
    """The next f16 at or above `exact`. Rounding down would clip the group, badly so among subnormals."""
    nearest = exact.half()
    above = torch.nextafter(nearest, nearest.new_tensor(torch.inf))
    return torch.where(nearest < exact, above, nearest).float().clamp_min(_SMALLEST_F16)


@torch.inference_mode()
def quantize(rows: Tensor, format: WeightFormat) -> QuantizedWeight:
    """Quantize f32 `[rows, inputs]`. Each group's range includes zero, so its zero point is within the codes'."""
    padded = nn.functional.pad(rows, (0, -rows.shape[1] % format.group_size))
    groups = padded.reshape(len(rows), -1, format.group_size)
    quantizer = IntQuant(narrow_range=False, signed=False, input_view_impl=nn.Identity())
    bits, zero = torch.tensor(float(format.bits)), torch.tensor(0.0)

    if format.zero_point == "none":
        middle = 2 ** (format.bits - 1)
        scale = _stored_scale(AbsMax(2, keepdim=True)(groups) / (middle - 1))
        zero_point = torch.full_like(scale, middle)
    else:
        # Brevitas extends a range down to zero but not up to it, which would clip an all-negative group.
        ends = torch.cat([groups.amin(2, keepdim=True), groups.amax(2, keepdim=True).clamp_min(0)], dim=2)
        scale = _stored_scale(AbsMinMax(2, keepdim=True)(ends) / quantizer.max_int(bits))
        depth = -NegativeMinOrZero(2, keepdim=True)(ends)
        if format.zero_point == "int":
            zero_point = quantizer.to_int(scale, zero, bits, depth)
        else:
            zero_point = (depth / scale).half().float()

    codes = quantizer.to_int(scale, zero_point, bits, groups).to(torch.uint8)
    return QuantizedWeight(codes.numpy(), scale[..., 0].half().numpy(), zero_point[..., 0].half().numpy())
