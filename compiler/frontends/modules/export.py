"""Exports a module on its example, without changing it."""

import copy
import inspect
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config

from qcompile.compiler.frontends.modules.quantized import BrevitasCodes, freeze_brevitas_layers
from qcompile.compiler.frontends.modules.signature import describe
from qcompile.compiler.graph.skeleton import Skeleton, export
from qcompile.compiler.sources.parameters import Parameter
from qcompile.errors import CompileError, InputError, QcompileError, first_line
from qcompile.runtime.artifact.signature import Signature

PyTree: TypeAlias = Any
"""Tensors or other values, nested in tuples, lists and dicts."""

_MAX_NESTING = 32
_PACKAGE_FOLDER = str(Path(__file__).parents[3])


@dataclass(frozen=True)
class Example:
    """The call that was exported, on a copy of the module in eval mode."""

    module: nn.Module
    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]

    def cloned(self) -> "Example":
        """Return the same call with copies of the arguments, which the module may then change in place."""
        return Example(self.module, _as_tensors(self.args), _as_tensors(self.kwargs))


class ExportedModule(NamedTuple):
    """A module as a graph, with a call that shows what the graph must give."""

    skeleton: Skeleton
    signature: Signature
    example: Example


def export_module(module: nn.Module, example: PyTree, dynamic_shapes: PyTree, prefix: str = "") -> ExportedModule:
    """Trace `module` on the inputs in `example`. `dynamic_shapes` is that of `torch.export.export`.

    The names of its weights are stored without the `prefix`.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"the module must be a torch.nn.Module, not {type(module).__name__}")
    if any(tensor.device.type != "cpu" for tensor in chain(module.parameters(), module.buffers())):
        raise InputError("the module's tensors must be on the CPU while it is compiled. Call its cpu() first")
    args, kwargs = _arguments(module, _as_tensors(example))
    positional_names = _positional_names(module, len(args))
    # As the memo of `deepcopy`, this makes the copy share the weights' memory.
    shared_weights = {id(weight): _exportable(weight) for weight in module.parameters()}
    try:
        module_copy = copy.deepcopy(module, shared_weights).eval()
        brevitas_codes = freeze_brevitas_layers(module_copy, lambda: module_copy(*args, **kwargs))
        call = Example(module_copy, args, kwargs)
        program = _export(call, dynamic_shapes)
    except QcompileError:
        raise
    except Exception as error:  # The module's code, and torch's tracing of it, raise errors of all kinds.
        raise CompileError(_failure_message(module, error)) from error

    parameters = _parameters(module_copy, brevitas_codes, prefix)
    skeleton = Skeleton.of(program, parameters.get, prefix)
    signature = describe(skeleton, program, positional_names)
    return ExportedModule(skeleton, signature, call)


def _parameters(module: nn.Module, brevitas_codes: Mapping[str, BrevitasCodes], prefix: str) -> dict[str, Parameter]:
    """Return the module's weights by name. A tied weight is stored under the first of its names."""
    stored_names: dict[int, str] = {}
    parameters = {}
    for path, weight in module.named_parameters(remove_duplicate=False):
        name = path.removeprefix(prefix)
        stored_name = stored_names.setdefault(id(weight), name)
        parameters[name] = replace(Parameter.of(stored_name, weight), imported=brevitas_codes.get(path))
    return parameters


def _exportable(weight: nn.Parameter) -> nn.Parameter:
    """Return a parameter with the same memory that torch can export.

    It cannot export a weight that was made in inference mode and asks for gradients.
    """
    return nn.Parameter(weight.detach(), requires_grad=False) if weight.is_inference() else weight


def _export(call: Example, dynamic_shapes: PyTree) -> ExportedProgram:
    trace = partial(
        export,
        call.module,
        call.args,
        call.kwargs,
        dynamic_shapes=dynamic_shapes,
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    try:
        return trace()
    except Exception as error:
        if "specialized it to be a constant (1)" not in str(error):
            raise
    # The example has a dynamic size of 1.
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return trace()


def _as_tensors(value: PyTree, depth: int = 0) -> PyTree:
    """Return `value` with each tensor or NumPy array replaced by a copy, as a tensor on the CPU."""
    if depth > _MAX_NESTING:
        raise InputError(f"example_inputs is nested more than {_MAX_NESTING} deep. Flatten it")
    if isinstance(value, Tensor):
        return value.detach().cpu().clone(memory_format=torch.contiguous_format)
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biuf":
            raise InputError(f"example_inputs has an array of {value.dtype}. Give numbers")
        return torch.from_numpy(value.copy())
    if isinstance(value, Mapping):
        return {key: _as_tensors(item, depth + 1) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_as_tensors(item, depth + 1) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    return value


def _arguments(module: nn.Module, example: PyTree) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
    """Split an example into positional and keyword arguments.

    A tuple or a list has the arguments, and a dict has them by name if `forward` takes those. Anything else is the one
    argument.
    """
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
    """Name `forward`'s positional parameters. Those of the `given` arguments that go to `*args` get numbers."""
    positional_kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(module.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in positional_kinds]
    return names + [f"number {index + 1}" for index in range(len(names), given)]


def _failure_message(module: nn.Module, error: Exception) -> str:
    """Say why torch could not export the module, and at which line of the user's code."""
    library_paths = (*torch.__path__, _PACKAGE_FOLDER, copy.__file__, "<")
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(library_paths)]
    place = ""
    if user_frames:
        innermost = user_frames[-1]
        place = f", at {innermost.filename}:{innermost.lineno}: {innermost.line}"
    details = re.findall(r"^  - (.*)", str(error), re.MULTILINE)
    cause = details[0][:300] if details else first_line(error)
    remedy = "Check example_inputs and dynamic_shapes, and that no branch depends on a tensor's values"
    return f"torch cannot export {type(module).__name__} ({cause}){place}. {remedy}"
