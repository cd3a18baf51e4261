"""Finds the tensors of a GGUF file that each of the model's was made into, and the steps that undo the conversion."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import gguf
import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.integrations.gguf import GGUF_ARCHS
from transformers.integrations.gguf.gguf_conversion_mapping import PermuteInputFeatures, PermuteRows, SubtractOne

from qcompile.compiler.sources.gguf.reader import GgufFile, GgufTensor
from qcompile.compiler.sources.transformers_types import HfModel

_ROTATE_NEIGHBOURS = ("llama", "granite", "granitemoe")
"""The architectures whose q and k are reordered, so that llama.cpp rotates neighbouring channels together."""
_ROUTED = re.compile(r"model\.layers\.(\d+)\.\w+\.(experts\.\w+|router\.weight|router\.bias|gate\.weight)")
_ROUTED_NAMES = {
    "experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    "experts.down_proj": ("ffn_down_exps.weight",),
    "experts.down_proj_bias": ("ffn_down_exps.bias",),
    "router.weight": ("ffn_gate_inp.weight",),
    "router.bias": ("ffn_gate_inp.bias",),
    "gate.weight": ("ffn_gate_inp.weight",),
}
"""gguf's map knows these tensors by their names in checkpoints, which are not the model's."""


@dataclass(frozen=True)
class Origin:
    """One of the model's tensors, as a file has it."""

    parts: tuple[GgufTensor, ...]
    """One tensor, or the two stacks whose rows the model has in one."""
    steps: tuple[loading.ConversionOps, ...] = ()
    is_interleaved: bool = False
    """Whether the parts' rows take turns, and the model has each expert's matrix transposed."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parts together."""
        first, *others = self.parts[0].shape
        return self.parts[0].shape if len(self.parts) == 1 else (first, others[0] * len(self.parts), *others[1:])

    def values(self) -> Tensor:
        """Read the tensor in floats."""
        parts = [part.values() for part in self.parts]
        values = parts[0] if len(parts) == 1 else torch.stack(parts, 2 if self.is_interleaved else 1).flatten(1, 2)
        for step in self.steps:
            values = _apply(step, values if isinstance(step, PermuteRows) else values.float())
        return values.mT if self.is_interleaved and values.ndim == 3 else values

    def row_order(self) -> Tensor:
        """Return the row of the parts, counted through them all, for each of the model's rows."""
        rows = torch.arange(self.shape[-2])
        if self.is_interleaved:
            rows = rows.view(len(self.parts), -1).T.flatten()
        for step in self.steps:
            rows = _apply(step, rows) if isinstance(step, PermuteRows) else rows
        return rows

    def input_order(self) -> Tensor | None:
        """Return the model's input for each stored column, or None if they are in order."""
        for step in self.steps:
            if isinstance(step, PermuteInputFeatures) and (step.permutation.diff() < 0).any():
                order: Tensor = step.input_permutation
                return order
        return None


def _apply(step: loading.ConversionOps, tensor: Tensor) -> Tensor:
    result: Tensor = step.convert({"tensor": tensor}, ["tensor"], ["tensor"])["tensor"]
    return result


def find_origins(file: GgufFile, model: HfModel) -> dict[str, Origin]:
    """Return the origin of each of the model's tensors that the file has."""
    if file.architecture in GGUF_ARCHS:
        return _by_rules(file, model)
    [architecture] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    origins = {}
    for name in model.state_dict():
        if routed := _ROUTED.fullmatch(name):
            keys = [f"blk.{routed[1]}.{key}" for key in _ROUTED_NAMES.get(routed[2], ("",))]
            if (fused := keys[0].replace("gate_exps", "gate_up_exps")) != keys[0] and fused in file.tensors:
                keys = [fused]
        else:
            keys = [names.get_name(name.replace(".sinks", ".sinks.weight"), try_suffixes=(".weight", ".bias")) or ""]
        if all(key in file.tensors for key in keys):
            origins[name] = Origin(
                parts=tuple(file.tensors[key] for key in keys),
                steps=_steps(file, file.tensors[keys[0]], model.config.head_dim),
                is_interleaved=file.architecture == "gpt-oss" and ".experts." in name,
            )
    return origins


def _steps(file: GgufFile, tensor: GgufTensor, head_size: int) -> tuple[loading.ConversionOps, ...]:
    if file.architecture in _ROTATE_NEIGHBOURS and re.search(r"\.attn_[qk]\.", tensor.name):
        return (PermuteRows(torch.arange(tensor.shape[0]).view(-1, head_size // 2, 2).mT.flatten()),)
    if file.architecture.startswith("gemma") and tensor.name.endswith("norm.weight"):
        return (SubtractOne(),)
    return ()


def _by_rules(file: GgufFile, model: HfModel) -> dict[str, Origin]:
    """Follow transformers' own rules for an architecture."""
    rules = GGUF_ARCHS[file.architecture](model.config)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    steps_of: Mapping[str | None, list[loading.ConversionOps]] = {
        pattern: [step for step in rule.operations if not isinstance(step, loading.Concatenate)]
        for rule in converters
        for pattern in rule.source_patterns
    }
    parts = defaultdict(list)
    patterns = {}
    for key in sorted(file.tensors):  # A gate comes before its up projection.
        name, patterns[name] = loading.rename_source_key(key, renamings, converters)
        parts[name].append(file.tensors[key])
    return {name: Origin(tuple(parts[name]), tuple(steps_of.get(patterns[name], ()))) for name in parts}
