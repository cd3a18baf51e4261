"""An exported graph whose tensors are all arguments, with what the weights file will hold for them."""

import io
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stderr
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import MODULE_PATH, STORED_NAME, aten, sizes
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.weights.layout import PackedMatrix


def export(
    module: torch.nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object] | None = None, **options: Any
) -> ExportedProgram:
    """Call `torch.export.export` with these options, and return a program without ops that work in place.

    Where torch fails it prints graphs and tracebacks. Only `--verbose` shows them.
    """
    with ExitStack() as stack, torch.no_grad():
        if not logging.getLogger("qcompile").isEnabledFor(logging.DEBUG):
            stack.enter_context(redirect_stderr(io.StringIO()))
            log = logging.getLogger("torch._subclasses.fake_tensor")
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        return _functional(torch.export.export(module, args, kwargs, strict=False, **options))


def _functional(program: ExportedProgram) -> ExportedProgram:
    """Return the program without ops that work in place. Most models have none, and are spared a second trace."""
    for node in program.graph.find_nodes(op="call_function", target=aten.detach_.default):
        node.target = aten.detach.default
    schemas = (getattr(node.target, "_schema", None) for node in program.graph.nodes)
    has_regions = any(node.op == "get_attr" for node in program.graph.nodes)
    if has_regions or any(schema and schema.is_mutable for schema in schemas):
        program.graph_module.recompile()
        program = program.run_decompositions({})
    return program


@dataclass
class Skeleton:
    """A graph, and the tensors that its stored arguments stand for."""

    graph: Graph
    stored: dict[str, Parameter] = field(default_factory=dict)
    """The entries of the weights file."""
    ends: set[str] = field(default_factory=set)
    """The stored names of the head and the embedding. Packing adds any other table that is only looked up."""
    pinned: set[str] = field(default_factory=set)
    """The stored names of the matrices whose precision the user chose by name."""
    convolutions: dict[str, int] = field(default_factory=dict)
    """The input channels of each matrix that was a convolution, by its stored name."""

    @classmethod
    def of(cls, program: ExportedProgram, known: Callable[[str], Parameter | None], prefix: str = "") -> "Skeleton":
        """Take over an exported program's graph, and mark its nodes with their stored names and module paths.

        `known` gives a tensor by its name in the model. If it gives None, the program's own is taken.
        `prefix` is the model's place in the module that was exported.
        """
        skeleton = cls(program.graph)
        first_with_name: dict[str, Node] = {}
        tensors: dict[str, Any] = {**program.state_dict, **program.constants}
        for node, spec in zip(skeleton.placeholders, program.graph_signature.input_specs, strict=True):
            if spec.target:
                name = spec.target.removeprefix(prefix)
                parameter = known(name) or Parameter.of(name, tensors[spec.target], is_constant=True)
                skeleton.stored[parameter.name] = parameter
                node.meta[STORED_NAME] = parameter.name
                first = first_with_name.setdefault(parameter.name, node)  # Tied weights become one argument.
                node.replace_all_uses_with(first)
        for node in skeleton.graph.nodes:
            node.meta.pop("tensor_meta", None)  # A second record of the shape, which the rewrites do not keep up.
            node.meta[MODULE_PATH] = _module_path(node, prefix)
        return skeleton

    def copy(self) -> "Skeleton":
        """Return a skeleton with a graph of its own, which later rewrites of this one leave alone."""
        graph = Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return replace(self, graph=graph)

    @property
    def placeholders(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder"]

    @property
    def inputs(self) -> list[Node]:
        """The arguments that a caller gives."""
        return [node for node in self.placeholders if STORED_NAME not in node.meta]

    @property
    def matrices(self) -> dict[str, PackedMatrix]:
        """The layout of each packed matrix, by its stored name."""
        return {name: parameter.matrix for name, parameter in self.stored.items() if parameter.matrix}

    @property
    def parameter_count(self) -> int:
        """The number of the model's weights, without its constants."""
        return sum(math.prod(parameter.shape) for parameter in self.stored.values() if not parameter.is_constant)

    def parameter(self, node: object) -> Parameter | None:
        """Return the entry of the weights file that a node stands for, if it is such an argument."""
        if not isinstance(node, Node) or node.op != "placeholder":
            return None
        return self.stored.get(node.meta.get(STORED_NAME, ""))

    def declare(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, beside: Node) -> Node:
        """Add a stored argument ahead of `beside`, but no entry of the weights file."""
        with self.graph.inserting_before(beside):
            node = self.graph.placeholder(f"stored_{len(self.graph.nodes)}")
        node.meta = {STORED_NAME: name, "val": beside.meta["val"].new_empty(shape, dtype=dtype)}
        return node

    def store(self, parameter: Parameter, beside: Node) -> Node:
        """Add an entry to the weights file, and an argument for it ahead of `beside`."""
        self.stored[parameter.name] = parameter
        return self.declare(parameter.name, parameter.shape, parameter.dtype, beside)

    def text(self) -> str:
        """Return a line for each op, with its result's shape and the module or the weight that it comes from."""
        return "".join(map(_line, self.graph.nodes))

    def prune(self) -> None:
        """Remove the ops, the stored arguments and the entries that no result depends on."""
        self.graph.eliminate_dead_code()
        for node in self.placeholders:
            if STORED_NAME in node.meta and not node.users:
                self.graph.erase_node(node)
        used = {node.meta.get(STORED_NAME) for node in self.placeholders}
        self.stored = {name: parameter for name, parameter in self.stored.items() if name in used}


def _module_path(node: Node, prefix: str) -> str:
    """Return the path of the innermost module that made a node, without `prefix`."""
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    if not modules:
        return ""
    path, _class_name = modules[-1]
    return f"{path}.".removeprefix(prefix).rstrip(".")


def _line(node: Node) -> str:
    """Return a node's line of `Skeleton.text`."""
    if node.op == "placeholder":
        call = "argument"
    else:
        target = getattr(node.target, "__name__", node.target)
        arguments = [str(value) for value in node.args]
        arguments += [f"{name}={value}" for name, value in node.kwargs.items()]
        call = f"{target}({', '.join(arguments)})"
    shape = list(sizes(node) or ())
    source = node.meta.get(STORED_NAME) or node.meta.get(MODULE_PATH)
    comment = " ".join(str(note) for note in (shape, source) if note)
    return f"{node.name} = {call}  # {comment}\n"
