"""The backend behind `torch.compile(model, backend="qcompile")`.

Dynamo hands over a graph whose weights are arguments. It is compiled on its first call, with those as its weights,
and again if they change. Dynamo decides which sizes vary.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import platformdirs
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import GraphModule, Interpreter, Node

from qcompile.compiler.options.build_options import BuildRequest
from qcompile.compiler.pipelines.fingerprint import content_fingerprint, identity_fingerprint
from qcompile.compiler.pipelines.module import PRECISIONS, ensure_module
from qcompile.compiler.workspace.stages import Stages
from qcompile.errors import InputError, choice
from qcompile.runtime.module import Module

_DEFAULTS: dict[str, Any] = {
    "precision": "int8",
    "target": "llvm-cpu",
    "target_arch": None,
    "iree_flags": (),
    "threads": None,
    "device": None,
    "check": True,
    "frozen_weights": False,
}
_MOST_VARIANTS = 64


def backend(
    graph: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    if unknown := sorted(set(options or {}) - set(_DEFAULTS)):
        raise InputError(f"the backend has no option {unknown[0]}. Choose from {', '.join(_DEFAULTS)}")
    return _Compiled(graph, examples, _DEFAULTS | dict(options or {}))


class _Arguments:
    """What each of the graph's arguments is to us."""

    def __init__(self, graph: GraphModule, examples: Sequence[Any]) -> None:
        nodes = graph.graph.find_nodes(op="placeholder")
        self.weights = [at for at, each in enumerate(examples) if isinstance(each, nn.Parameter)]
        self.names = {at: re.sub("^l_self_|modules_|parameters_", "", nodes[at].name) + str(at) for at in self.weights}
        self.floats = [at for at, node in enumerate(nodes) if _is_wrapped_float(node)]
        others = [at for at in range(len(nodes)) if at not in (*self.weights, *self.floats)]
        self.tensors = [at for at in others if isinstance(examples[at], Tensor)]
        self.shapes = [[str(size) for size in nodes[at].meta["example_value"].shape] for at in self.tensors]
        self.integers = {at: str(nodes[at].meta["example_value"]) for at in others if at not in self.tensors}
        self.carried = [at for at, name in self.integers.items() if not any(name in shape for shape in self.shapes)]
        """An integer that is no tensor's size travels as the length of one, plus 2 so that it stays dynamic."""
        self.shapes += [[f"{self.integers[at]} + 2"] for at in self.carried]

    def inputs(self, given: Sequence[Any]) -> list[Tensor]:
        return [
            *(given[at] for at in self.tensors),
            *(torch.empty(given[at] + 2, dtype=torch.uint8) for at in self.carried),
        ]


def _is_wrapped_float(node: Node) -> bool:
    value = node.meta["example_value"]
    return (
        isinstance(value, Tensor) and value.dtype == torch.float64 and all(user.target == "item" for user in node.users)
    )


class Graph(nn.Module):
    """Dynamo's graph as a module that holds its weights."""

    def __init__(self, graph: GraphModule, arguments: _Arguments, given: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.arguments = graph, arguments
        self.floats = {at: float(given[at]) for at in arguments.floats}
        for at, name in arguments.names.items():
            self.register_parameter(name, given[at])

    def forward(self, inputs: list[Tensor]) -> Any:
        arguments, sizes = self.arguments, dict[str, Any]()
        for tensor, shape in zip(inputs, arguments.shapes, strict=True):
            for name, size in zip(shape, tensor.shape, strict=True):
                torch._check(sizes.setdefault(name, size) == size)  # type: ignore[no-untyped-call]
        values: dict[int, Any] = dict(zip(arguments.tensors, inputs, strict=False))
        values |= {at: getattr(self, name) for at, name in arguments.names.items()}
        values |= {at: SimpleNamespace(item=each.__float__) for at, each in self.floats.items()}
        values |= {
            at: sizes[f"{name} + 2"] - 2 if at in arguments.carried else sizes[name]
            for at, name in arguments.integers.items()
        }
        with torch.fx.traceback.preserve_node_meta():
            return Interpreter(self.graph).run(*(values[at] for at in range(len(values))))


class _Compiled:
    def __init__(self, graph: GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._graph, self._arguments, self._options = graph, _Arguments(graph, examples), options
        self._precision = choice("precision", options["precision"], PRECISIONS)
        self._builds = BuildRequest(
            options["target"], target_arch=options["target_arch"], iree_flags=options["iree_flags"]
        ).options()
        self._variants: dict[tuple[object, ...], tuple[list[Tensor], list[Module]]] = {}
        """The weights are kept, so that no other tensor can take their identity."""
        self._fingerprint = identity_fingerprint if options["frozen_weights"] else content_fingerprint

    def __call__(self, *given: Any) -> Any:
        arguments = self._arguments
        weights, inputs = [given[at] for at in arguments.weights], arguments.inputs(given)
        key = (*map(self._fingerprint, weights), *(float(given[at]) for at in arguments.floats))
        if key not in self._variants and len(self._variants) == _MOST_VARIANTS:
            del self._variants[next(iter(self._variants))]
        _, modules = self._variants.setdefault(key, (weights, []))
        for module in modules:
            try:
                return module(inputs)
            except InputError:  # Export can narrow a range that dynamo left open.
                continue
        modules.append(self._compile(given, inputs))
        return modules[-1](inputs)

    def _compile(self, given: Sequence[Any], inputs: list[Tensor]) -> Module:
        dynamic = [
            {axis: Dim.AUTO for axis, name in enumerate(shape) if not name.isdigit()}
            for shape in self._arguments.shapes
        ]
        module, cache = Graph(self._graph, self._arguments, given), platformdirs.user_cache_path("qcompile") / "graphs"
        check = self._options["check"]
        folder = ensure_module(
            module, (inputs,), (dynamic,), self._precision, self._builds, cache.joinpath, False, Stages(), check
        )
        return Module(folder, self._options["threads"], self._options["device"])
