"""Reads a checkpoint's `quantization_config`, and refuses by name what cannot be imported. It needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NoReturn

from qcompile.errors import ModelError
from qcompile.files import JsonObject, JsonValue
from qcompile.runtime.artifact.formats import Precision

Layout = Literal["gptq", "gptq_v2", "awq", "packed", "bytes", "fp8", "bnb_int8", "bnb_nf4", "mxfp4", "gguf"]
"""How a checkpoint stores a quantized layer. `readers.py` has a reader for each, but for MXFP4 and GGUF."""

_SUPPORTED = "GPTQ, AWQ, compressed-tensors, fp8, MXFP4, Quark W8A8, or bitsandbytes int8 or NF4"
_STATIC_NOTE = "the checkpoint's rounding of activations is not used: they are kept at least as exact as it would"
_CACHE_NOTE = "the checkpoint's KV cache scales are not used. --kv-cache int8 or fp8 finds its own at run time"


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint was quantized, in the terms that importing it needs."""

    method: str
    """The tool's name, as in `quant_method`."""
    layout: Layout
    precision: Precision
    group_size: int = 0
    """How many inputs share a scale, or 0 for a whole row."""
    rows_per_scale: int = 1
    """How many rows share a scale. Only block-wise quantization has more than one."""
    notes: tuple[str, ...] = ()
    """Warnings about the checkpoint's settings that are not used."""


def read_scheme(settings: JsonObject) -> Scheme | None:
    """Return the scheme that the result of `read_settings` describes, or None for a float model."""
    config = settings.get("quantization_config")
    if not config:
        return None
    try:
        is_early_bitsandbytes = config.get("load_in_8bit") or config.get("load_in_4bit")
        default_method = "bitsandbytes" if is_early_bitsandbytes else None
        method = str(config.get("quant_method", default_method)).lower()
        if method not in _METHODS:
            _refuse(f"the quantization method {method}")
        return _METHODS[method](config)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ModelError(
            f"the quantization_config in config.json cannot be read ({error!r}). Download or copy it again"
        ) from error


def _refuse(what: str) -> NoReturn:
    raise ModelError(f"this checkpoint uses {what}, which is not supported. Use the original model, or {_SUPPORTED}")


def _size(number: JsonValue) -> int:
    """Check the size of a group or a block. The -1 that stands for a whole row becomes 0."""
    if not isinstance(number, int) or number < -1:
        raise ValueError(f"{number!r} is no size")
    return max(number, 0)


def _integer_precision(method: str, bits: JsonValue) -> Precision:
    if bits == 4:
        return "int4"
    if bits == 8:
        return "int8"
    _refuse(f"{bits}-bit {method}")


def _notes(*, quantizes_activations: bool, quantizes_cache: bool) -> tuple[str, ...]:
    notes = []
    if quantizes_activations:
        notes.append(_STATIC_NOTE)
    if quantizes_cache:
        notes.append(_CACHE_NOTE)
    return tuple(notes)


def _gptq(config: JsonObject) -> Scheme:
    format = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if config.get("is_marlin_format"):
        format = "marlin"
    if format not in ("gptq", "gptq_v2"):
        _refuse(f"GPTQ's format {format}")
    for feature in ("adapter", "rotation"):
        if config.get(feature):
            _refuse(f"GPTQ with the setting {feature}")
    return Scheme(
        method="gptq",
        layout="gptq" if format == "gptq" else "gptq_v2",
        precision=_integer_precision("GPTQ", config["bits"]),
        group_size=_size(config.get("group_size", 128)),
    )


def _awq(config: JsonObject) -> Scheme:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if version != "gemm":
        _refuse(f"AWQ {version.upper()}")
    if config.get("backend") == "llm-awq":
        _refuse("AWQ from llm-awq")
    if config.get("bits", 4) != 4:
        _refuse(f"{config['bits']}-bit AWQ")
    return Scheme(method="awq", layout="awq", precision="int4", group_size=_size(config.get("group_size", 128)))


def _compressed_tensors(config: JsonObject) -> Scheme | None:
    """Return the scheme of llm-compressor's format, or None for a model that is only pruned."""
    method = "compressed-tensors"
    sparsity = config.get("sparsity_config")
    if sparsity and sparsity.get("format") != "dense":  # A dense one stores its zeros like any other weight.
        _refuse(f"{method} with a sparsity_config of the format {sparsity.get('format')}")
    if config.get("transform_config"):
        _refuse(f"{method} with a transform_config")
    if sparsity and not config.get("config_groups"):
        return None

    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    if not groups:
        _refuse(f"{method} with no scheme for its weights")
    weights = groups[0]["weights"]
    if any(group["weights"] != weights for group in groups):
        _refuse(f"{method} with several schemes for its weights")
    format = groups[0].get("format") or config.get("format")
    if format not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"):
        _refuse(f"{method}' format {format}")

    strategy = weights.get("strategy")
    number_type = weights["type"]
    bits = weights["num_bits"]
    if strategy not in ("tensor", "channel", "group", "block"):
        _refuse(f"{method}' strategy {strategy}")
    if strategy == "block":
        rows_per_scale, group_size = weights["block_structure"]
    else:
        rows_per_scale = 1
        group_size = weights.get("group_size") or 0

    is_packed = format == "pack-quantized"
    if is_packed and number_type == "int":
        precision = _integer_precision(method, bits)
    elif is_packed or bits != 8:
        _refuse(f"{method} with {bits}-bit {number_type} weights as {format}")
    elif number_type == "float":
        precision = "fp8"
    else:
        precision = "int8" if _size(group_size) else "w8a8"
    return Scheme(
        method=method,
        layout="packed" if is_packed else "bytes",
        precision=precision,
        group_size=_size(group_size),
        rows_per_scale=_size(rows_per_scale),
        notes=_notes(
            quantizes_activations=any(group.get("input_activations") for group in groups),
            quantizes_cache=bool(config.get("kv_cache_scheme")),
        ),
    )


def _quark(config: JsonObject) -> Scheme:
    global_config = config["global_quant_config"]
    weights = global_config["weight"]
    export = config.get("export") or {}
    if weights["dtype"] != "int8" or weights["qscheme"] not in ("per_tensor", "per_channel"):
        _refuse(f"Quark with {weights['dtype']} weights {weights['qscheme']}")
    if weights["qscheme"] == "per_channel" and weights.get("ch_axis") != 0:
        _refuse("Quark with a scale for each input")
    if export.get("weight_format", "real_quantized") != "real_quantized":
        _refuse(f"Quark's weight format {export['weight_format']}")
    for setting in ("layer_quant_config", "layer_type_quant_config"):
        overrides = config.get(setting) or {}
        if any(override.get("weight") != weights for override in overrides.values()):
            _refuse(f"Quark with other weights in its {setting}")
    if global_config.get("bias"):
        _refuse("Quark with quantized biases")
    algorithms = config.get("algo_config") or []
    if any(algorithm.get("name") in ("rotation", "quarot") for algorithm in algorithms):
        _refuse("Quark with rotations")
    notes = _notes(
        quantizes_activations=bool(global_config.get("input_tensors")),
        quantizes_cache=bool(export.get("kv_cache_group")),
    )
    return Scheme(method="quark", layout="bytes", precision="w8a8", notes=notes)


def _fp8(config: JsonObject) -> Scheme:
    if config.get("fmt", "e4m3") != "e4m3" or config.get("expert_dtype", "fp8") != "fp8":
        _refuse(f"fp8 with the type {config.get('fmt') or config.get('expert_dtype')}")
    rows_per_scale, group_size = config.get("weight_block_size") or (1, 0)
    return Scheme(
        method="fp8",
        layout="fp8",
        precision="fp8",
        group_size=_size(group_size),
        rows_per_scale=_size(rows_per_scale),
        notes=_notes(quantizes_activations=True, quantizes_cache=bool(config.get("kv_cache_scheme"))),
    )


def _mxfp4(config: JsonObject) -> Scheme:
    return Scheme(method="mxfp4", layout="mxfp4", precision="mxfp4")


def _bitsandbytes(config: JsonObject) -> Scheme:
    if config.get("load_in_8bit"):
        return Scheme(method="bitsandbytes", layout="bnb_int8", precision="w8a8")
    quant_type = config.get("bnb_4bit_quant_type", "fp4")
    if quant_type != "nf4":
        _refuse(f"bitsandbytes {quant_type}")
    return Scheme(method="bitsandbytes", layout="bnb_nf4", precision="nf4")


def _gguf(config: JsonObject) -> Scheme:
    """Read what `sources/gguf/config.py` writes. Each tensor has its own type, and this is the commonest."""
    return Scheme(method="gguf", layout="gguf", precision=config["precision"])


_METHODS: dict[str, Callable[[JsonObject], Scheme | None]] = {
    "gguf": _gguf,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "quark": _quark,
    "bitsandbytes": _bitsandbytes,
}
