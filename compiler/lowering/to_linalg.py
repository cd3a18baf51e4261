"""Lowers the exported program to linalg, through torch-mlir.

Custom ops leave as calls to declared functions, and each weight matrix as one packed argument.
"""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torch.fx import Graph, Node
from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras.fx_importer import ContextCache, FxImporter
from torch_mlir.passmanager import PassManager

from qcompile.compiler.graph.nodes import MODULE_PATH, STORED_NAME, UPDATED_BY, origin, source_line
from qcompile.compiler.mlir.bindings import (
    IrAttribute,
    IrContext,
    IrFunction,
    IrLocation,
    IrModule,
    IrOperation,
    IrValue,
)
from qcompile.compiler.mlir.contexts import new_context
from qcompile.compiler.mlir.text import located_text, place_of
from qcompile.compiler.ops.calls import (
    OP_ATTRIBUTE,
    PARAMETER_ATTRIBUTE,
    RESULT_ATTRIBUTE,
    dictionary_text,
    op_attribute,
)
from qcompile.compiler.ops.op import TORCH_OPS, Op
from qcompile.compiler.passes.decomposition import decompose
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.compiler.workspace.tools import run_tool
from qcompile.errors import CompileError, first_line
from qcompile.runtime.artifact.manifest import FORWARD
from qcompile.shape_libs import library_text

_WITH_LOCATIONS = ["--mlir-print-debuginfo", "--mlir-print-local-scope"]


class _Locations(ContextCache):  # type: ignore[misc]
    """Gives each op its module, and the line that called it, as its location."""

    node: Node
    """The node that is being imported."""

    def get_node_location(self, node: Node) -> IrLocation:
        self.node = node
        place = None
        if source := source_line(node):
            file, line = source
            place = ir.Location.file(Path(file).name, line, 0, context=self._c)
        return ir.Location.name(node.meta.get(MODULE_PATH) or "", place, context=self._c)


def _torch_context() -> IrContext:
    context = new_context(ir)
    torch_dialect.register_dialect(context)
    return context


def _marks(argument: Node) -> IrAttribute:
    """Return the attributes of a function's argument: its stored name, and the result that is written over it."""
    marks = {}
    if STORED_NAME in argument.meta:
        marks[PARAMETER_ATTRIBUTE] = ir.StringAttr.get(argument.meta[STORED_NAME])
    if UPDATED_BY in argument.meta:
        marks[RESULT_ATTRIBUTE] = ir.IntegerAttr.get(ir.IndexType.get(), argument.meta[UPDATED_BY])
    return ir.DictAttr.get(marks)


def import_graph(graph: Graph) -> IrModule:
    """Return the raw torch IR. Every tensor of the model is an argument, marked with its name in the weights file.

    An op with shape functions has no result type yet: that comes from the shape library.
    """
    context = _torch_context()

    def is_known(node: Node) -> bool:
        return bool(context.is_registered_operation(f"torch.{str(node.target).removesuffix('.default')}"))

    decompose(graph, is_known)
    module = _import(graph, context)
    function = module.body.operations[0]
    with context, ir.Location.unknown():
        arguments = (node for node in graph.nodes if node.op == "placeholder")
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(_marks, arguments)))
        # torch.export has checked the broadcasts, so torch-mlir need not check them again at run time.
        function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
        for op in _custom_ops(function):
            _prepare_custom_op(op)
    return module


def _import(graph: Graph, context: IrContext) -> IrModule:
    """Run torch-mlir's importer, with our locations."""
    importer = FxImporter(context=context)
    locations = _Locations(context, py_attr_tracker=importer._py_attr_tracker)
    importer._cc = locations
    try:
        importer.import_stateless_graph(graph, func_name=FORWARD)
    except Exception as error:  # The importer raises errors of several kinds.
        raise CompileError(
            f"cannot lower {origin(locations.node)}: {first_line(error)}. Write it with other ops"
        ) from error
    return importer.module


def _prepare_custom_op(op: IrOperation) -> None:
    """Give an op the name that the shape library knows it by. Refuse one that is neither torch-mlir's nor ours."""
    name = _name(op).removeprefix("torch.")
    if name not in TORCH_OPS:
        raise CompileError(f"torch-mlir cannot lower {name}{place_of(op.location)}. Write it with other ops")
    op.attributes["name"] = ir.StringAttr.get(name)
    if TORCH_OPS[name].has_shape_functions:
        _forget_type(op)


def _forget_type(op: IrOperation) -> None:
    """Leave an op's result type for torch-mlir to infer. A cast after it keeps the type that torch gave."""
    result = op.results[0]
    with ir.InsertionPoint.after(op):
        cast = ir.Operation.create(
            "torch.tensor_static_info_cast", results=[result.type], operands=[result], loc=op.location
        )
    result.replace_all_uses_except(cast.result, cast)
    result.set_type(ir.Type.parse("!torch.vtensor"))


def lower_to_torch_backend(module: IrModule) -> str:
    """Infer shapes and dtypes with the shape library, and decompose to the ops that backends lower."""
    custom_ops = sorted({_name(op) for op in _custom_ops(module.body.operations[0])})
    folder = Path(tempfile.mkdtemp(prefix="qcompile-shapes-"))
    library = folder / "library.mlir"
    library.write_text(library_text(custom_ops), encoding="utf-8")
    options = f'backend-legal-ops={",".join(custom_ops)} extra-library="{library}"'
    pipeline = f"builtin.module(torch-function-to-torch-backend-pipeline{{{options}}})"
    torch_ir = run_tool("torch-mlir-opt", located_text(module), [f"--pass-pipeline={pipeline}", *_WITH_LOCATIONS])
    shutil.rmtree(folder)  # After a failure it stays, since the command that reproduces the failure reads it.
    return torch_ir


def lower_to_linalg(torch_ir: str, matrices: Mapping[str, PackedMatrix]) -> str:
    """Replace the custom ops with calls, and lower the rest. `matrices` has the packed weights by their names."""
    with _torch_context(), ir.Location.unknown():
        module = ir.Module.parse(torch_ir)
        function = module.body.operations[0]
        declared: dict[str, str] = {}
        for operation in _custom_ops(function):
            op = _read_op(operation).lowered(lambda weights: _pack(weights, matrices))
            _replace_with_call(module, operation, op, declared)
        _drop_unused_parameters(function)
        pipeline = str(PassManager.parse("builtin.module(torch-backend-to-linalg-on-tensors-backend-pipeline)"))
    # The pipeline ends with a verifier that allows no calls.
    pipeline = pipeline.replace(",torch-verify-linalg-on-tensors-backend-contract", "")
    flags = [f"--pass-pipeline={pipeline}", *_WITH_LOCATIONS]
    source = located_text(module)
    linalg = run_tool("torch-mlir-opt", source, flags)
    if " tm_tensor." in linalg:  # IREE spells torch-mlir's own scatters and scans differently, unless they are generic.
        return run_tool("torch-mlir-opt", source, [*flags, "--mlir-print-op-generic"])
    return linalg


def _custom_ops(function: IrFunction) -> list[IrOperation]:
    """Return the ops of a function that the torch dialect does not define."""
    operations = (op.operation for op in function.regions[0].blocks[0].operations)
    return [op for op in operations if op.name == "torch.operator"]


def _name(op: IrOperation) -> str:
    return str(ir.StringAttr(op.attributes["name"]).value)


def _read_op(operation: IrOperation) -> Op[IrValue]:
    """Return a custom op of the torch IR, in which each setting is the result of a constant."""
    definition = TORCH_OPS[_name(operation)]
    fields = {}
    for argument, value in zip(definition.arguments(), operation.operands, strict=True):
        if argument.setting_type:
            fields[argument.name] = argument.setting_type(value.owner.attributes["value"].value)
        elif str(value.type) != "!torch.none":
            fields[argument.name] = value
    return definition(**fields)


def _pack(weights: IrValue, matrices: Mapping[str, PackedMatrix]) -> PackedMatrix:
    """Give the argument that holds a matrix its packed type, and return the matrix."""
    argument = ir.BlockArgument(weights)
    function = argument.owner.owner
    marks = function.attributes["arg_attrs"][argument.arg_number]
    matrix = matrices[marks[PARAMETER_ATTRIBUTE].value]
    sizes = ",".join(map(str, matrix.type.shape))
    element = "si32" if matrix.format.is_quantized else matrix.type.element
    weights.set_type(ir.Type.parse(f"!torch.vtensor<[{sizes}],{element}>"))
    return matrix


def _replace_with_call(module: IrModule, operation: IrOperation, op: Op[IrValue], declared: dict[str, str]) -> None:
    """Replace `operation` with a call of a function that is declared to compute `op`.

    Equal ops share one function. `declared` has the functions' names so far, by their attribute and type.
    """
    attribute = dictionary_text(op_attribute(op))
    result_types = [result.type for result in operation.results]
    type = ir.FunctionType.get([operand.type for operand in op.operands], result_types)
    key = f"{attribute}{type}"
    if key not in declared:
        declared[key] = f"op{len(declared)}_{op.name}"  # No tuned kernel's name starts like this.
        attributes = {
            "sym_name": ir.StringAttr.get(declared[key]),
            "sym_visibility": ir.StringAttr.get("private"),
            "function_type": ir.TypeAttr.get(type),
            OP_ATTRIBUTE: ir.Attribute.parse(attribute),
        }
        ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
    call = ir.Operation.create(
        "func.call",
        results=result_types,
        operands=op.operands,
        attributes={"callee": ir.FlatSymbolRefAttr.get(declared[key])},
        loc=operation.location,
        ip=ir.InsertionPoint(operation),
    )
    for result, replacement in zip(operation.results, call.results, strict=True):
        result.replace_all_uses_with(replacement)
    operation.erase()


def _drop_unused_parameters(function: IrFunction) -> None:
    """Remove the weights that no op uses. Most are scales and zero points, which the packed arguments now hold."""
    if "arg_attrs" not in function.attributes:
        return
    block = function.regions[0].blocks[0]
    marks = list(function.attributes["arg_attrs"])
    for number in reversed(range(len(marks))):
        if PARAMETER_ATTRIBUTE in marks[number] and not list(block.arguments[number].uses):
            block.erase_argument(number)
            del marks[number]
    type = ir.FunctionType.get(list(block.arguments.types), function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(type)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)
