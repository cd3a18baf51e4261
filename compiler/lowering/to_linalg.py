"""From the exported program to linalg, through torch-mlir.

Custom ops leave as calls to declared functions, and each weight matrix as one packed argument.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from torch.fx import Graph, Node
from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras.fx_importer import ContextCache, FxImporter
from torch_mlir.passmanager import PassManager

from qcompile.compiler.graph.nodes import MODULE_PATH, STORED_NAME, UPDATED_BY, origin, source_line
from qcompile.compiler.mlir.text import located_text, place_of
from qcompile.compiler.ops import definitions as ops
from qcompile.compiler.ops.calls import OP_ATTRIBUTE, PARAMETER_ATTRIBUTE, RESULT_ATTRIBUTE, Setting, dictionary_text
from qcompile.compiler.passes.decomposition import decompose
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.compiler.workspace.tools import run_tool
from qcompile.errors import CompileError, first_line
from qcompile.runtime.artifact.manifest import FORWARD
from qcompile.shape_libs import LIBRARY

_WITH_LOCATIONS = ["--mlir-print-debuginfo", "--mlir-print-local-scope"]
QUANTIZED_MATMUL = "quant.matmul_rhs_group_quant"
_WEIGHT_OPS = {
    op.name().replace("::", "."): kind
    for kind, group in (("matmul", (*ops.MATMULS, ops.expert_matmul)), ("embedding", ops.EMBEDDINGS))
    for op in group
}


class _Locations(ContextCache):  # type: ignore[misc]
    """An op's location is its module, and the line that called it."""

    node: Node
    """The one that is being imported."""

    def get_node_location(self, node: Node) -> Any:
        self.node, line = node, source_line(node)
        place = ir.Location.file(Path(line[0]).name, line[1], 0, context=self._c) if line else None
        return ir.Location.name(node.meta.get(MODULE_PATH) or "", place, context=self._c)


def _new_context() -> Any:
    context = ir.Context()
    torch_dialect.register_dialect(context)
    return context


def _marks(argument: Node) -> Any:
    marks = {}
    if STORED_NAME in argument.meta:
        marks[PARAMETER_ATTRIBUTE] = ir.StringAttr.get(argument.meta[STORED_NAME])
    if UPDATED_BY in argument.meta:
        marks[RESULT_ATTRIBUTE] = ir.IntegerAttr.get(ir.IndexType.get(), argument.meta[UPDATED_BY])
    return ir.DictAttr.get(marks)


def import_graph(graph: Graph) -> Any:
    """The raw torch IR. Every tensor of the model is an argument, marked with its name in the weights file.

    The quantized matmul's result has no shape or dtype yet: those come from the shape library.
    """
    context = _new_context()

    def is_known(node: Node) -> bool:
        return bool(context.is_registered_operation(f"torch.{str(node.target).removesuffix('.default')}"))

    decompose(graph, is_known)
    importer = FxImporter(context=context)
    importer._cc = locations = _Locations(context, py_attr_tracker=importer._py_attr_tracker)
    try:
        importer.import_stateless_graph(graph, func_name=FORWARD)
    except Exception as error:  # The importer raises errors of several kinds.
        raise CompileError(
            f"cannot lower {origin(locations.node)}: {first_line(error)}. Write it with other ops"
        ) from error
    module = importer.module
    function = module.body.operations[0]
    with context, ir.Location.unknown():
        arguments = (node for node in graph.nodes if node.op == "placeholder")
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(_marks, arguments)))
        # torch.export has checked the broadcasts, so torch-mlir need not check them again at run time.
        function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
        for op in _custom_ops(function):
            name = _name(op).removeprefix("torch.")
            if not name.startswith(("quant.", "qcompile.")):
                raise CompileError(f"torch-mlir cannot lower {name}{place_of(op.location)}. Write it with other ops")
            op.attributes["name"] = ir.StringAttr.get(name)
            if name == QUANTIZED_MATMUL:
                _forget_type(op)
    return module


def _forget_type(op: Any) -> None:
    result = op.results[0]
    with ir.InsertionPoint.after(op):
        cast = ir.Operation.create("torch.tensor_static_info_cast", [result.type], [result], loc=op.location)
    result.replace_all_uses_except(cast.result, cast)
    result.set_type(ir.Type.parse("!torch.vtensor"))


def lower_to_torch_backend(module: Any, library: Path | None = LIBRARY) -> str:
    """Infer shapes and dtypes with the shape library, and decompose to the ops that backends lower."""
    legal = sorted({_name(op) for op in _custom_ops(module.body.operations[0])})
    options = f"backend-legal-ops={','.join(legal)}" + (f' extra-library="{library}"' if library else "")
    pipeline = f"builtin.module(torch-function-to-torch-backend-pipeline{{{options}}})"
    return run_tool("torch-mlir-opt", located_text(module), [f"--pass-pipeline={pipeline}", *_WITH_LOCATIONS])


def lower_to_linalg(torch_ir: str, matrices: Mapping[str, PackedMatrix]) -> str:
    with _new_context(), ir.Location.unknown():
        module = ir.Module.parse(torch_ir)
        function = module.body.operations[0]
        declared: dict[str, str] = {}
        for op in _custom_ops(function):
            _replace_with_call(module, op, matrices, declared)
        _drop_unused_parameters(function)
        pipeline = str(PassManager.parse("builtin.module(torch-backend-to-linalg-on-tensors-backend-pipeline)"))
    # The pipeline ends with a verifier that allows no calls.
    flags = [
        f"--pass-pipeline={pipeline.replace(',torch-verify-linalg-on-tensors-backend-contract', '')}",
        *_WITH_LOCATIONS,
    ]
    linalg = run_tool("torch-mlir-opt", source := located_text(module), flags)
    # IREE spells torch-mlir's own scatters and scans differently, except in the generic form.
    return (
        run_tool("torch-mlir-opt", source, [*flags, "--mlir-print-op-generic"]) if " tm_tensor." in linalg else linalg
    )


def _custom_ops(function: Any) -> list[Any]:
    operations = (op.operation for op in function.regions[0].blocks[0].operations)
    return [op for op in operations if op.name == "torch.operator"]


def _name(op: Any) -> str:
    return str(ir.StringAttr(op.attributes["name"]).value)


def _replace_with_call(module: Any, op: Any, matrices: Mapping[str, PackedMatrix], declared: dict[str, str]) -> None:
    name, operands = _name(op), list(op.operands)
    settings: dict[str, Setting]
    if name in _WEIGHT_OPS:
        matrix = matrices[_parameter(operands[1])]
        operands = operands[: 3 if matrix.experts else 2]
        sizes = ",".join(map(str, matrix.type.shape))
        element = "si32" if matrix.format.is_quantized else matrix.type.element
        operands[1].set_type(ir.Type.parse(f"!torch.vtensor<[{sizes}],{element}>"))
        settings = {"kind": _WEIGHT_OPS[name], "outputs": matrix.outputs, "inputs": matrix.inputs}
        settings |= msgspec.structs.asdict(matrix.format) | ({"experts": matrix.experts} if matrix.experts else {})
    else:
        settings = {"kind": name.removeprefix("qcompile.")}
        schema, given, operands = getattr(ops, name.removeprefix("qcompile."))._schema, operands, []
        for argument, operand in zip(schema.arguments, given, strict=True):
            if "Tensor" not in str(argument.type):
                settings[argument.name] = operand.owner.attributes["value"].value
            elif str(operand.type) != "!torch.none":
                operands.append(operand)

    type = ir.FunctionType.get([operand.type for operand in operands], [op.result.type])
    key = f"{settings}{type}"
    if key not in declared:
        declared[key] = f"op{len(declared)}_{settings['kind']}"  # No tuned kernel's name starts like this.
        attributes = {
            "sym_name": ir.StringAttr.get(declared[key]),
            "sym_visibility": ir.StringAttr.get("private"),
            "function_type": ir.TypeAttr.get(type),
            OP_ATTRIBUTE: ir.Attribute.parse(dictionary_text(settings)),
        }
        ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
    callee = {"callee": ir.FlatSymbolRefAttr.get(declared[key])}
    call = ir.Operation.create(
        "func.call", [op.result.type], operands, callee, loc=op.location, ip=ir.InsertionPoint(op)
    )
    op.result.replace_all_uses_with(call.result)
    op.erase()


def _parameter(value: Any) -> str:
    argument = ir.BlockArgument(value)
    marks = argument.owner.owner.attributes["arg_attrs"][argument.arg_number]
    return str(marks[PARAMETER_ATTRIBUTE].value)


def _drop_unused_parameters(function: Any) -> None:
    """Scales and zero points, above all: they are now inside the packed arguments."""
    if "arg_attrs" not in function.attributes:
        return
    block = function.regions[0].blocks[0]
    marks = list(function.attributes["arg_attrs"])
    for at in reversed(range(len(marks))):
        if PARAMETER_ATTRIBUTE in marks[at] and not list(block.arguments[at].uses):
            block.erase_argument(at)
            del marks[at]
    type = ir.FunctionType.get(list(block.arguments.types), function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(type)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)
