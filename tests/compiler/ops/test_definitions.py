"""Each op's definition is complete, and the shape library agrees with it."""

import re

import pytest
import torch
from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect

from qcompile import shape_libs
from qcompile.compiler.graph.skeleton import Skeleton, export
from qcompile.compiler.lowering.to_linalg import import_graph, lower_to_torch_backend
from qcompile.compiler.ops.in_torch import trace
from qcompile.compiler.ops.matrices import QuantizedMatmul
from qcompile.compiler.ops.op import TORCH_OPS, Op

LIBRARY = "shape_libs/custom_ops.mlir"
INFERRED_OPS = [name for name, definition in TORCH_OPS.items() if definition.has_shape_functions]
MLIR_DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.int32: "si32"}


def quantized_matmul(*leading, dtype):
    return QuantizedMatmul(
        lhs=torch.empty(*leading, 64, dtype=dtype),
        rhs=torch.empty(24, 64, dtype=torch.uint8),
        scale=torch.empty(24, 2, 1, dtype=torch.float16),
        zero_point=torch.empty(24, 2, 1, dtype=torch.uint8),
        bit_width=4,
        group_size=32,
    )


EXAMPLES = [quantized_matmul(5, dtype=torch.float32), quantized_matmul(2, 5, dtype=torch.float16)]
"""Calls of the ops that have shape functions."""


@pytest.fixture(scope="module")
def library():
    """The type of each function in the shape library, by its name."""
    with ir.Context() as context:
        torch_dialect.register_dialect(context)
        module = ir.Module.parse(shape_libs.LIBRARY.read_text(encoding="utf-8"))
        return {function.sym_name.value: str(function.type) for function in module.body.operations}


def function_type(definition, tensor_type, result_type):
    """Return the type of a function that takes an op's arguments, with each tensor described by a `tensor_type`."""
    inputs = []
    for argument in definition.arguments():
        if argument.setting_type:
            inputs.append(f"!torch.{argument.setting_type.__name__}")
        elif argument.is_optional:
            inputs.append(f"!torch.optional<{tensor_type}>")
        else:
            inputs.append(f"!torch.{tensor_type}")
    return f"({', '.join(inputs)}) -> !torch.{result_type}"


def needed_functions(name):
    """Return the type of each function that torch-mlir looks for, to infer the result of an op."""
    definition = TORCH_OPS[name]
    return {
        f"__torch_mlir_shape_fn.{name}": function_type(definition, "list<int>", "list<int>"),
        f"__torch_mlir_dtype_fn.{name}": function_type(definition, "tuple<int, int>", "int"),
    }


class OneOp(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, *operands):
        return trace(self.op.with_operands(operands))


def inferred_type(name, op):
    """Return the result type that torch-mlir finds for an op."""
    program = export(OneOp(op), tuple(op.operands))
    skeleton = Skeleton.of(program, known=lambda _: None)
    torch_ir = lower_to_torch_backend(import_graph(skeleton.graph))
    return re.search(rf'torch.operator "{name}".* -> (\S+)', torch_ir)[1]


@pytest.mark.parametrize("name", list(TORCH_OPS))
def test_an_op_can_be_checked_and_lowered(name):
    definition = TORCH_OPS[name]
    assert definition.compute is not Op.compute, f"Give {definition.__name__} a `compute`, for the checks to run"
    is_lowered = definition.reference_body is not Op.reference_body or definition.lowered is not Op.lowered
    assert is_lowered, f"Give {definition.__name__} a `reference_body`, or a `lowered` that returns an op with one"


@pytest.mark.parametrize("name", list(TORCH_OPS))
def test_an_op_names_only_operands_that_it_has(name):
    definition = TORCH_OPS[name]
    named = {*definition.row_operands, definition.updated_operand} - {None}
    assert named <= set(definition.operand_names())


@pytest.mark.parametrize("name", INFERRED_OPS)
def test_the_library_has_an_ops_functions(library, name):
    for function, type in needed_functions(name).items():
        assert library.get(function) == type, f'{LIBRARY} needs func.func @"{function}" of type {type}'


def test_each_function_of_the_library_belongs_to_an_op(library):
    needed = {function for name in INFERRED_OPS for function in needed_functions(name)}
    unused = sorted(set(library) - needed)
    assert not unused, f"Set `has_shape_functions` in the definition, or remove {unused} from {LIBRARY}"


@pytest.mark.parametrize("name", INFERRED_OPS)
def test_the_library_infers_the_type_that_the_definition_gives(name):
    definition = TORCH_OPS[name]
    examples = [op for op in EXAMPLES if type(op) is definition]
    assert examples, f"Add a call of {definition.__name__} to EXAMPLES in this file"
    for op in examples:
        shape = ",".join(map(str, op.result_shape()))
        dtype = getattr(torch, op.result_dtype) if op.result_dtype else op.first_operand.dtype
        assert inferred_type(name, op) == f"!torch.vtensor<[{shape}],{MLIR_DTYPES[dtype]}>"
