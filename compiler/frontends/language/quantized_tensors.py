"""Matches the quantized layers of a checkpoint with the model's matrices and stacks of experts."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

from transformers import core_model_loading as loading

from qcompile.compiler.frontends.language.renaming import Renaming
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.parameters import Parameter, StackedCodes
from qcompile.compiler.sources.prequantized.matrix import import_matrix, quantized_weight_keys
from qcompile.compiler.sources.prequantized.schemes import Scheme
from qcompile.compiler.sources.prequantized.stacks import dequantize_stack, mxfp4_stack, stack_of
from qcompile.errors import ModelError


class QuantizedTensors(NamedTuple):
    parameters: dict[str, Parameter]
    keys: set[str]
    """The checkpoint's tensors that they are made of."""


def find_quantized(renaming: Renaming, checkpoint: Checkpoint, scheme: Scheme) -> QuantizedTensors:
    """Return a parameter for each matrix or stack that the checkpoint holds as codes and scales."""
    found = _mxfp4_stacks(renaming, checkpoint) if scheme.layout == "mxfp4" else _layers(renaming, checkpoint, scheme)
    if not found.parameters:
        raise ModelError(
            f"config.json says that this checkpoint is quantized ({scheme.method}), but it has no such tensors. "
            "Use the config that belongs to these weights"
        )
    return found


def _mxfp4_stacks(renaming: Renaming, checkpoint: Checkpoint) -> QuantizedTensors:
    found = QuantizedTensors(parameters={}, keys=set())
    for key in (key.removesuffix("_blocks") for key in checkpoint.shapes if key.endswith("_blocks")):
        name, _ = renaming.target_of(key)
        if name in renaming.state and renaming.state[name].ndim == 3:
            shape = tuple(renaming.state[name].shape)
            found.parameters[name] = _stack_parameter(name, shape, mxfp4_stack(checkpoint, key, shape))
            found.keys.update({f"{key}_blocks", f"{key}_scales"})
    return found


def _layers(renaming: Renaming, checkpoint: Checkpoint, scheme: Scheme) -> QuantizedTensors:
    """Import linear layers: each as a matrix of the model, or as one expert's part of a stack."""
    parameters = {}
    parts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    weight_keys = sorted(quantized_weight_keys(checkpoint, scheme), key=loading.dot_natural_key)
    for key in weight_keys:
        name, pattern = renaming.target_of(key)
        if pattern:
            parts[name][pattern].append(key)
        elif name in renaming.state and renaming.state[name].ndim == 2:
            outputs, inputs = renaming.state[name].shape
            imported = import_matrix(checkpoint, scheme, key, outputs, inputs)
            parameters[name] = Parameter(name, (outputs, inputs), source=imported.dequantize, imported=imported)

    for name, keys_by_pattern in parts.items():
        shape = tuple(renaming.state[name].shape)
        converter = renaming.converter_of(next(iter(keys_by_pattern)))
        columns = [keys_by_pattern[pattern] for pattern in converter.source_patterns]
        if not _stacks_rows(converter) or len(shape) != 3 or any(len(keys) != shape[0] for keys in columns):
            raise ModelError(f"{name} is put together from quantized parts in a new way. Use the original model")
        _, outputs, inputs = shape
        experts = [
            [import_matrix(checkpoint, scheme, key, outputs // len(keys), inputs) for key in keys]
            for keys in zip(*columns, strict=True)
        ]
        parameters[name] = _stack_parameter(name, shape, stack_of(name, experts))

    layers = {key.removesuffix(".weight") for key in weight_keys}
    return QuantizedTensors(parameters, keys={key for key in checkpoint.shapes if _is_in_layer(key, layers)})


def _is_in_layer(key: str, layers: set[str]) -> bool:
    """Whether a tensor belongs to one of the layers, and is not its bias. Some formats' names go on past "weight"."""
    layer, _, leaf = key.rpartition(".")
    return leaf != "bias" and (layer in layers or key.rpartition(".weight.")[0] in layers)


def _stacks_rows(converter: loading.WeightConverter) -> bool:
    """Whether a rule only stacks the experts, and puts each one's matrices above each other."""
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    return steps in ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)])


def _stack_parameter(name: str, shape: tuple[int, ...], stack: StackedCodes) -> Parameter:
    return Parameter(name, shape, source=partial(dequantize_stack, stack), imported=stack)
