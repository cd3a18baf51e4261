"""Shape, dtype and value-semantics functions of the custom ops, in the form that torch-mlir loads."""

from pathlib import Path

LIBRARY = Path(__file__).with_name("custom_ops.mlir")
