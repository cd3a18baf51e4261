"""Finds a checkpoint's quantization settings, wherever its writer put them. It needs no torch."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from qcompile.files import read_json_object


def read_settings(folder: Path) -> dict[str, Any]:
    """Read config.json, with any quantization settings under `quantization_config`."""
    settings = read_json_object(folder / "config.json")
    text = settings.get("text_config")
    found = (
        settings.get("quantization_config")
        or settings.get("compression_config")
        or (isinstance(text, dict) and text.get("quantization_config"))
        or _from_own_file(folder)
    )
    return settings | {"quantization_config": found} if found else settings


def _from_own_file(folder: Path) -> dict[str, Any] | None:
    """Early releases of AutoGPTQ and AutoAWQ leave config.json as it was."""
    gptq, awq = folder / "quantize_config.json", folder / "quant_config.json"
    if not (gptq.is_file() or awq.is_file()) or _has_only_floats(folder):
        return None
    if gptq.is_file():
        return {"quant_method": "gptq"} | read_json_object(gptq)
    own = read_json_object(awq)
    return {"quant_method": "awq", "bits": own.get("w_bit", 4), "group_size": own.get("q_group_size", 128)} | own


def _has_only_floats(folder: Path) -> bool:
    """Whether the weights are at hand and show that the file is left over from another checkpoint."""
    names: list[str] = []
    for shard in folder.glob("*.safetensors"):
        try:
            with safe_open(shard, "numpy") as file:
                names += file.keys()
        except (SafetensorError, OSError):  # Reading the weights will report it.
            return False
    return bool(names) and not any(name.endswith(".qweight") for name in names)
