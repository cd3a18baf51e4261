"""Exports a module on its example, without changing it."""

import copy
import inspect
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config

from qcompile.compiler.frontends.modules.quantized import freeze_brevitas_layers
from qcompile.compiler.frontends.modules.signature import describe
from qcompile.compiler.graph.skeleton import Skeleton, export
from qcompile.compiler.sources.parameters import Parameter
from qcompile.errors import CompileError, InputError, QcompileError, first_line
from qcompile.runtime.artifact.signature import Signature

_DEEPEST = 32


@dataclass(frozen=True)
class Example:
    """The call that was exported, on a copy of the module in eval mode."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def cloned(self) -> "Example":
        """With arguments of its own, which the module may change in place."""
        return Example(self.module, _as_tensors(self.args), _as_tensors(self.kwargs))


def export_module(module: nn.Module, example: Any, dynamic_shapes: Any) -> tuple[Skeleton, Signature, Example]:
    if not isinstance(module, nn.Module):
        raise InputError(f"the module must be a torch.nn.Module, not {type(module).__name__}")
    tensors = list(chain(module.parameters(), module.buffers()))
    if any(each.device.type != "cpu" for each in tensors):
        raise InputError("the module's tensors must be on the CPU while it is compiled. Call its cpu() first")
    args, kwargs = _arguments(module, _as_tensors(example))
    positional = _positional_names(module, len(args))
    shared = {id(each): _exportable(each) for each in module.parameters()}
    try:
        own = copy.deepcopy(module, shared).eval()
        codes = freeze_brevitas_layers(own, lambda: own(*args, **kwargs))
        program = _export(own, args, kwargs, dynamic_shapes)
    except QcompileError:
        raise
    except Exception as error:  # The module's code, and torch's tracing of it, raise errors of all kinds.
        raise CompileError(_explained(module, error)) from error

    first: dict[int, str] = {}
    parameters = {
        name: replace(Parameter.of(first.setdefault(id(each), name), each), imported=codes.get(name))
        for name, each in own.named_parameters(remove_duplicate=False)
    }
    skeleton = Skeleton.of(program, parameters.get)
    return skeleton, describe(skeleton, program, positional), Example(own, args, kwargs)


def _exportable(weight: nn.Parameter) -> nn.Parameter:
    """The same memory. torch cannot export a weight that was made in inference mode and asks for gradients."""
    return nn.Parameter(weight.detach(), requires_grad=False) if weight.is_inference() else weight


def _export(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    options = {"dynamic_shapes": dynamic_shapes, "prefer_deferred_runtime_asserts_over_guards": True}
    try:
        return export(module, args, kwargs, **options)
    except Exception as error:
        if "specialized it to be a constant (1)" not in str(error):
            raise
    # The example has a dynamic size of 1.
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return export(module, args, kwargs, **options)


def _as_tensors(value: Any, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise InputError(f"example_inputs is nested more than {_DEEPEST} deep. Flatten it")
    if isinstance(value, Tensor):
        return value.detach().cpu().clone(memory_format=torch.contiguous_format)
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biuf":
            raise InputError(f"example_inputs has an array of {value.dtype}. Give numbers")
        return torch.from_numpy(value.copy())
    if isinstance(value, Mapping):
        return {key: _as_tensors(each, depth + 1) for key, each in value.items()}
    if isinstance(value, tuple | list):
        items = [_as_tensors(each, depth + 1) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _arguments(module: nn.Module, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or a list has the arguments, and a dict has them by name if `forward` takes those."""
    if type(example) in (tuple, list):
        return tuple(example), {}
    if isinstance(example, dict):
        try:
            inspect.signature(module.forward).bind(**example)
            return (), example
        except TypeError:
            pass
    return (example,), {}


def _positional_names(module: nn.Module, given: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names + [f"number {at + 1}" for at in range(len(names), given)]


def _explained(module: nn.Module, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        each
        for each in frames
        if not each.filename.startswith((*torch.__path__, str(Path(__file__).parents[3]), copy.__file__, "<"))
    ]
    place = f", at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
    details = re.findall(r"^  - (.*)", str(error), re.MULTILINE)
    cause = details[0][:300] if details else first_line(error)
    remedy = "Check example_inputs and dynamic_shapes, and that no branch depends on a tensor's values"
    return f"torch cannot export {type(module).__name__} ({cause}){place}. {remedy}"
