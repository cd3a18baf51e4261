"""Finds a checkpoint's quantization settings, wherever its writer put them. It needs no torch."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from qcompile.files import JsonObject, read_json_object


def read_settings(folder: Path) -> JsonObject:
    """Read config.json, with any quantization settings under `quantization_config`."""
    settings = read_json_object(folder / "config.json")
    text_config = settings.get("text_config")
    quantization = (
        settings.get("quantization_config")
        or settings.get("compression_config")
        or (isinstance(text_config, dict) and text_config.get("quantization_config"))
        or _from_separate_file(folder)
    )
    if quantization:
        settings["quantization_config"] = quantization
    return settings


def _from_separate_file(folder: Path) -> JsonObject | None:
    """Read the file in which early releases of AutoGPTQ and AutoAWQ put their settings, leaving config.json alone."""
    gptq_file = folder / "quantize_config.json"
    awq_file = folder / "quant_config.json"
    if not (gptq_file.is_file() or awq_file.is_file()) or _has_only_floats(folder):
        return None
    if gptq_file.is_file():
        return {"quant_method": "gptq"} | read_json_object(gptq_file)
    awq = read_json_object(awq_file)
    return {"quant_method": "awq", "bits": awq.get("w_bit", 4), "group_size": awq.get("q_group_size", 128)} | awq


def _has_only_floats(folder: Path) -> bool:
    """Return whether the weights are at hand and unquantized, so that a settings file is left over from others."""
    names: list[str] = []
    for shard in folder.glob("*.safetensors"):
        try:
            with safe_open(shard, "numpy") as file:
                names += file.keys()
        except (SafetensorError, OSError):  # Reading the weights will report it.
            return False
    return bool(names) and not any(name.endswith(".qweight") for name in names)
