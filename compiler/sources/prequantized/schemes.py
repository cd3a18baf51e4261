"""Reads a checkpoint's `quantization_config`, and refuses by name what cannot be imported. It needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from qcompile.errors import ModelError
from qcompile.runtime.artifact.formats import Precision

Layout = Literal["gptq", "gptq_v2", "awq", "packed", "bytes", "bnb_int8", "bnb_nf4"]
_Config = Mapping[str, Any]

_SUPPORTED = "GPTQ, AWQ, compressed-tensors, Quark W8A8, or bitsandbytes int8 or NF4"
_STATIC_NOTE = "the checkpoint's rounding of activations is not used: they are kept at least as exact as it would"
_CACHE_NOTE = "the checkpoint's KV cache scales are not used. --kv-cache int8 or fp8 finds its own at run time"


@dataclass(frozen=True)
class Scheme:
    method: str
    layout: Layout
    precision: Precision
    group_size: int = 0
    """0 is a whole row."""
    rows_per_scale: int = 1
    notes: tuple[str, ...] = ()


def _refuse(what: str) -> NoReturn:
    raise ModelError(f"this checkpoint uses {what}, which is not supported. Use the original model, or {_SUPPORTED}")


def _size(number: Any) -> int:
    if not isinstance(number, int) or number < -1:
        raise ValueError(f"{number!r} is no size")
    return max(number, 0)


def _integers(name: str, bits: object) -> Precision:
    return "int4" if bits == 4 else "int8" if bits == 8 else _refuse(f"{bits}-bit {name}")


def _gptq(config: _Config) -> Scheme:
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        _refuse(f"GPTQ's format {'marlin' if config.get('is_marlin_format') else layout}")
    for feature in ("adapter", "rotation"):
        if config.get(feature):
            _refuse(f"GPTQ with the setting {feature}")
    precision, size = _integers("GPTQ", config["bits"]), _size(config.get("group_size", 128))
    return Scheme("gptq", "gptq" if layout == "gptq" else "gptq_v2", precision, size)


def _awq(config: _Config) -> Scheme:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if version != "gemm" or config.get("backend") == "llm-awq":
        _refuse("AWQ from llm-awq" if version == "gemm" else f"AWQ {version.upper()}")
    if config.get("bits", 4) != 4:
        _refuse(f"{config['bits']}-bit AWQ")
    return Scheme("awq", "awq", "int4", _size(config.get("group_size", 128)))


def _compressed_tensors(config: _Config) -> Scheme | None:
    name = "compressed-tensors"
    sparsity = config.get("sparsity_config")
    if sparsity and sparsity.get("format") != "dense":  # A dense one stores its zeros like any other weight.
        _refuse(f"{name} with a sparsity_config of the format {sparsity.get('format')}")
    if config.get("transform_config"):
        _refuse(f"{name} with a transform_config")
    if sparsity and not config.get("config_groups"):
        return None
    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    if not groups or any(group["weights"] != groups[0]["weights"] for group in groups):
        _refuse(f"{name} with {'several schemes' if groups else 'no scheme'} for its weights")
    weights, format = groups[0]["weights"], groups[0].get("format") or config.get("format")
    if format not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"):
        _refuse(f"{name}' format {format}")
    strategy, kind, bits = weights.get("strategy"), weights["type"], weights["num_bits"]
    if strategy not in ("tensor", "channel", "group", "block"):
        _refuse(f"{name}' strategy {strategy}")
    rows, size = weights["block_structure"] if strategy == "block" else (1, weights.get("group_size") or 0)
    notes = (_STATIC_NOTE,) * any(group.get("input_activations") for group in groups)
    notes += (_CACHE_NOTE,) * bool(config.get("kv_cache_scheme"))
    if format == "pack-quantized" and kind == "int":
        return Scheme(name, "packed", _integers(name, bits), _size(size), _size(rows), notes)
    if bits != 8 or format == "pack-quantized":
        _refuse(f"{name} with {bits}-bit {kind} weights as {format}")
    precision: Precision = "fp8" if kind == "float" else "int8" if _size(size) else "w8a8"
    return Scheme(name, "bytes", precision, _size(size), _size(rows), notes)


def _quark(config: _Config) -> Scheme:
    own = config["global_quant_config"]
    weights, export = own["weight"], config.get("export") or {}
    if weights["dtype"] != "int8" or weights["qscheme"] not in ("per_tensor", "per_channel"):
        _refuse(f"Quark with {weights['dtype']} weights {weights['qscheme']}")
    if weights["qscheme"] == "per_channel" and weights.get("ch_axis") != 0:
        _refuse("Quark with a scale for each input")
    if export.get("weight_format", "real_quantized") != "real_quantized":
        _refuse(f"Quark's weight format {export['weight_format']}")
    for feature in ("layer_quant_config", "layer_type_quant_config"):
        if any(each.get("weight") != weights for each in (config.get(feature) or {}).values()):
            _refuse(f"Quark with other weights in its {feature}")
    if own.get("bias") or any(each.get("name") in ("rotation", "quarot") for each in config.get("algo_config") or []):
        _refuse("Quark with quantized biases" if own.get("bias") else "Quark with rotations")
    notes = (_STATIC_NOTE,) * bool(own.get("input_tensors")) + (_CACHE_NOTE,) * bool(export.get("kv_cache_group"))
    return Scheme("quark", "bytes", "w8a8", notes=notes)


def _bitsandbytes(config: _Config) -> Scheme:
    if config.get("load_in_8bit"):
        return Scheme("bitsandbytes", "bnb_int8", "w8a8")
    if (type := config.get("bnb_4bit_quant_type", "fp4")) != "nf4":
        _refuse(f"bitsandbytes {type}")
    return Scheme("bitsandbytes", "bnb_nf4", "nf4")


_METHODS: dict[str, Callable[[_Config], Scheme | None]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "bitsandbytes": _bitsandbytes,
}


def read_scheme(settings: _Config) -> Scheme | None:
    """From the result of `read_settings`. None for a float model."""
    if not (config := settings.get("quantization_config")):
        return None
    try:
        is_early_bitsandbytes = config.get("load_in_8bit") or config.get("load_in_4bit")
        method = str(config.get("quant_method", "bitsandbytes" if is_early_bitsandbytes else None)).lower()
        return _METHODS[method](config) if method in _METHODS else _refuse(f"the quantization method {method}")
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ModelError(
            f"the quantization_config in config.json cannot be read ({error!r}). Download or copy it again"
        ) from error
