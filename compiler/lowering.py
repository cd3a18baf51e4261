"""From the exported program to linalg, through torch-mlir.

Custom ops leave as calls to declared functions, and each weight matrix as one packed argument.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from torch.export import ExportedProgram
from torch_mlir import fx, ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.passmanager import PassManager

from qcompile.compiler import ops
from qcompile.compiler.layout import PackedMatrix
from qcompile.compiler.mlir.calls import FORWARD, OP_ATTRIBUTE, PARAMETER_ATTRIBUTE, Setting, dictionary_text
from qcompile.compiler.tools import run_tool
from qcompile.errors import CompileError
from qcompile.shape_libs import LIBRARY

QUANTIZED_MATMUL = "quant.matmul_rhs_group_quant"
_WEIGHT_OPS = {
    op.name().replace("::", "."): kind
    for kind, group in (("matmul", ops.MATMULS), ("embedding", ops.EMBEDDINGS))
    for op in group
}


def import_program(program: ExportedProgram, stored_name: Callable[[str], str]) -> Any:
    """The raw torch IR. Every tensor of the model is an argument, marked with its name in the weights file.

    The quantized matmul's result has no shape or dtype yet: those come from the shape library.
    """
    program = program.run_decompositions(fx.get_decomposition_table())
    module = fx.stateless_fx_import(program.graph_module, model_name=FORWARD)
    function = module.body.operations[0]
    with module.context, ir.Location.unknown():
        targets = (spec.target for spec in program.graph_signature.input_specs)
        marks = [{PARAMETER_ATTRIBUTE: ir.StringAttr.get(stored_name(name))} if name else {} for name in targets]
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(mark) for mark in marks])
        # torch.export has checked the broadcasts, so torch-mlir need not check them again at run time.
        function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
        for op in _custom_ops(function):
            name = _name(op).removeprefix("torch.")
            op.attributes["name"] = ir.StringAttr.get(name)
            if name == QUANTIZED_MATMUL:
                _forget_type(op)
    return module


def _forget_type(op: Any) -> None:
    result = op.results[0]
    with ir.InsertionPoint.after(op):
        cast = ir.Operation.create("torch.tensor_static_info_cast", [result.type], [result])
    result.replace_all_uses_except(cast.result, cast)
    result.set_type(ir.Type.parse("!torch.vtensor"))


def lower_to_torch_backend(module: Any, library: Path | None = LIBRARY) -> str:
    """Infer shapes and dtypes with the shape library, and decompose to the ops that backends lower."""
    legal = sorted({_name(op) for op in _custom_ops(module.body.operations[0])})
    options = f"backend-legal-ops={','.join(legal)}" + (f' extra-library="{library}"' if library else "")
    pipeline = f"builtin.module(torch-function-to-torch-backend-pipeline{{{options}}})"
    return run_tool("torch-mlir-opt", str(module), [f"--pass-pipeline={pipeline}"])


def lower_to_linalg(torch_ir: str, matrices: Mapping[str, PackedMatrix]) -> str:
    context = ir.Context()
    torch_dialect.register_dialect(context)
    with context, ir.Location.unknown():
        module = ir.Module.parse(torch_ir)
        function = module.body.operations[0]
        declared: dict[str, str] = {}
        for op in _custom_ops(function):
            _replace_with_call(module, op, matrices, declared)
        _drop_unused_parameters(function)
        pipeline = str(PassManager.parse("builtin.module(torch-backend-to-linalg-on-tensors-backend-pipeline)"))
    # The pipeline ends with a verifier that allows no calls.
    pipeline = pipeline.replace(",torch-verify-linalg-on-tensors-backend-contract", "")
    return run_tool("torch-mlir-opt", str(module), [f"--pass-pipeline={pipeline}"])


def _custom_ops(function: Any) -> list[Any]:
    operations = (op.operation for op in function.regions[0].blocks[0].operations)
    return [op for op in operations if op.name == "torch.operator"]


def _name(op: Any) -> str:
    return str(ir.StringAttr(op.attributes["name"]).value)


def _replace_with_call(module: Any, op: Any, matrices: Mapping[str, PackedMatrix], declared: dict[str, str]) -> None:
    name, operands = _name(op), list(op.operands)
    settings: dict[str, Setting]
    if name in _WEIGHT_OPS:
        operands = operands[:2]
        matrix = matrices[_parameter(operands[1])]
        sizes = ",".join(map(str, matrix.type.shape))
        element = "si32" if matrix.format.is_quantized else matrix.type.element
        operands[1].set_type(ir.Type.parse(f"!torch.vtensor<[{sizes}],{element}>"))
        settings = {"kind": _WEIGHT_OPS[name], "outputs": matrix.outputs, "inputs": matrix.inputs}
        settings |= msgspec.structs.asdict(matrix.format)
    elif name.startswith("qcompile."):
        settings = {"kind": name.removeprefix("qcompile.")}
        for argument in reversed(getattr(ops, name.removeprefix("qcompile."))._schema.arguments):
            if str(argument.type) != "Tensor":
                settings[argument.name] = operands.pop().owner.attributes["value"].value
    else:
        raise CompileError(f"torch-mlir cannot lower the op {name}, which this model uses")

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
    call = ir.Operation.create("func.call", [op.result.type], operands, callee, ip=ir.InsertionPoint(op))
    op.result.replace_all_uses_with(call.result)
    op.erase()


def _parameter(value: Any) -> str:
    argument = ir.BlockArgument(value)
    marks = argument.owner.owner.attributes["arg_attrs"][argument.arg_number]
    return str(marks[PARAMETER_ATTRIBUTE].value)


def _drop_unused_parameters(function: Any) -> None:
    """Scales and zero points, above all: they are now inside the packed arguments."""
    block = function.regions[0].blocks[0]
    marks = list(function.attributes["arg_attrs"])
    for at in reversed(range(len(marks))):
        if PARAMETER_ATTRIBUTE in marks[at] and not list(block.arguments[at].uses):
            block.erase_argument(at)
            del marks[at]
    type = ir.FunctionType.get(list(block.arguments.types), function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(type)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)
