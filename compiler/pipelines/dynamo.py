"""The backend behind `torch.compile(model, backend="qcompile")`.

Dynamo hands over a graph whose weights are arguments. It is compiled on its first call, with those as its weights,
and again if they change. Dynamo decides which sizes vary.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from typing import Any, TypeAlias

import platformdirs
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import GraphModule, Interpreter, Node

from qcompile.compiler.options.build_options import BuildRequest
from qcompile.compiler.options.compile_options import CompileOptions
from qcompile.compiler.options.recipe_options import RecipeOptions
from qcompile.compiler.pipelines.fingerprint import content_fingerprint, identity_fingerprint
from qcompile.compiler.pipelines.module import PRECISIONS, ensure_module
from qcompile.errors import InputError, choice
from qcompile.runtime.module import Module

GraphArgument: TypeAlias = Any
"""A tensor, or an integer that may be symbolic. Its position among the graph's arguments tells which."""

_MOST_VARIANTS = 64
_LEAST_DYNAMIC_SIZE = 2
"""Export takes a size of 0 or 1 for a constant."""


@dataclass(frozen=True)
class _BackendOptions:
    """What `torch.compile(..., options={...})` may set."""

    precision: str = "int8"
    target: str = "llvm-cpu"
    target_arch: str | None = None
    iree_flags: Sequence[str] = ()
    threads: int | None = None
    device: str | None = None
    check: bool = True
    frozen_weights: bool = False

    def for_compile(self) -> CompileOptions:
        """Return the options of each compile. A bad one raises here, and not at the first call."""
        precision = choice("precision", self.precision, PRECISIONS)
        build = BuildRequest(target=self.target, target_arch=self.target_arch, iree_flags=self.iree_flags)
        build.options()
        return CompileOptions(recipe=RecipeOptions(precision=precision), build=build, check=self.check)


def backend(
    graph: GraphModule, examples: Sequence[GraphArgument], options: Mapping[str, Any] | None = None
) -> Callable[..., object]:
    """Return a function that takes the place of `graph`."""
    options = options or {}
    known = [option.name for option in fields(_BackendOptions)]
    if unknown := sorted(set(options) - set(known)):
        raise InputError(f"the backend has no option {unknown[0]}. Choose from {', '.join(known)}")
    return _CompiledGraph(graph, examples, _BackendOptions(**options))


class _ArgumentRoles:
    """The role of each of the graph's arguments, by position. Sizes go by dynamo's names, such as "s0" or "64"."""

    def __init__(self, graph: GraphModule, examples: Sequence[GraphArgument]) -> None:
        self.weights: dict[int, str] = {}
        """The name of each one as a parameter."""
        self.floats: list[int] = []
        self.tensors: list[int] = []
        self.integers: dict[int, str] = {}
        """The name of each one as a size."""
        self.shapes: list[list[str]] = []
        """The shape of each of the `inputs`."""
        for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            value = node.meta["example_value"]
            if isinstance(examples[position], nn.Parameter):
                self.weights[position] = re.sub("^l_self_|modules_|parameters_", "", node.name) + str(position)
            elif _is_wrapped_float(node):
                self.floats.append(position)
            elif isinstance(examples[position], Tensor):
                self.tensors.append(position)
                self.shapes.append([str(size) for size in value.shape])
            else:
                self.integers[position] = str(value)

        tensor_sizes = {size for shape in self.shapes for size in shape}
        self.carried = [position for position, name in self.integers.items() if name not in tensor_sizes]
        """An integer that is no tensor's size travels as the length of one, made longer so that it stays dynamic."""
        self.shapes += [[_carrier_size(self.integers[position])] for position in self.carried]

    def inputs(self, arguments: Sequence[GraphArgument]) -> list[Tensor]:
        """Return what the compiled module takes: the tensors, and then one for each carried integer."""
        inputs = [arguments[position] for position in self.tensors]
        for position in self.carried:
            inputs.append(torch.empty(arguments[position] + _LEAST_DYNAMIC_SIZE, dtype=torch.uint8))
        return inputs


def _carrier_size(integer: str) -> str:
    return f"{integer} + {_LEAST_DYNAMIC_SIZE}"


def _is_wrapped_float(node: Node) -> bool:
    """Tell whether an argument is a Python float, which dynamo passes as a tensor that is only ever unwrapped."""
    value = node.meta["example_value"]
    is_double = isinstance(value, Tensor) and value.dtype == torch.float64
    return is_double and all(user.target == "item" for user in node.users)


class Graph(nn.Module):
    """Dynamo's graph as a module that holds its weights."""

    def __init__(self, graph: GraphModule, roles: _ArgumentRoles, arguments: Sequence[GraphArgument]) -> None:
        super().__init__()
        self.graph = graph
        self.roles = roles
        self.floats = {position: float(arguments[position]) for position in roles.floats}
        for position, name in roles.weights.items():
            self.register_parameter(name, arguments[position])

    def forward(self, inputs: list[Tensor]) -> object:
        roles = self.roles
        sizes: dict[str, int] = {}
        for tensor, shape in zip(inputs, roles.shapes, strict=True):
            for name, size in zip(shape, tensor.shape, strict=True):
                torch._check(sizes.setdefault(name, size) == size)  # type: ignore[no-untyped-call]

        arguments: dict[int, object] = dict(zip(roles.tensors, inputs, strict=False))
        for position, name in roles.weights.items():
            arguments[position] = getattr(self, name)
        for position, number in self.floats.items():
            arguments[position] = SimpleNamespace(item=number.__float__)
        for position, name in roles.integers.items():
            if position in roles.carried:
                arguments[position] = sizes[_carrier_size(name)] - _LEAST_DYNAMIC_SIZE
            else:
                arguments[position] = sizes[name]

        in_order = [arguments[position] for position in range(len(arguments))]
        with torch.fx.traceback.preserve_node_meta():
            return Interpreter(self.graph).run(*in_order)


@dataclass
class _WeightsVariant:
    """What was compiled for one set of weights and floats."""

    weights: list[Tensor]
    """The weight tensors, kept alive so that no other tensor can take their identity."""
    modules: list[Module] = field(default_factory=list)


class _CompiledGraph:
    """Runs a graph through the module that was compiled for the call's weights, and compiles one if there is none."""

    def __init__(self, graph: GraphModule, examples: Sequence[GraphArgument], options: _BackendOptions) -> None:
        self._graph = graph
        self._roles = _ArgumentRoles(graph, examples)
        self._options = options
        self._compile_options = options.for_compile()
        self._variants: dict[tuple[object, ...], _WeightsVariant] = {}
        self._fingerprint = identity_fingerprint if options.frozen_weights else content_fingerprint

    def __call__(self, *arguments: GraphArgument) -> object:
        inputs = self._roles.inputs(arguments)
        modules = self._variant_for(arguments).modules
        for module in modules:
            try:
                return module(inputs)
            except InputError:  # Export can narrow a range that dynamo left open.
                continue
        modules.append(self._compile(arguments, inputs))
        return modules[-1](inputs)

    def _variant_for(self, arguments: Sequence[GraphArgument]) -> _WeightsVariant:
        weights = [arguments[position] for position in self._roles.weights]
        floats = [float(arguments[position]) for position in self._roles.floats]
        key = (*map(self._fingerprint, weights), *floats)
        if key not in self._variants:
            if len(self._variants) == _MOST_VARIANTS:
                oldest = next(iter(self._variants))
                del self._variants[oldest]
            self._variants[key] = _WeightsVariant(weights)
        return self._variants[key]

    def _compile(self, arguments: Sequence[GraphArgument], inputs: list[Tensor]) -> Module:
        module = Graph(self._graph, self._roles, arguments)
        dynamic_shapes = [_dynamic_axes(shape) for shape in self._roles.shapes]
        cache = platformdirs.user_cache_path("qcompile") / "graphs"
        folder = ensure_module(module, (inputs,), (dynamic_shapes,), self._compile_options, cache)
        return Module(folder, threads=self._options.threads, device=self._options.device)


def _dynamic_axes(shape: Sequence[str]) -> dict[int, object]:
    return {axis: Dim.AUTO for axis, size in enumerate(shape) if not size.isdigit()}
