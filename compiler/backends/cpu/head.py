"""Lets the runtime ask for only the first logits of each row. That makes a draft model's step cheaper."""

from dataclasses import dataclass

from qcompile.compiler.weights.layout import ROW_PADDING
from qcompile.runtime.artifact.conventions import LIMIT_LOGITS

BLOCK_LIMIT = "head_blocks"
"""The global with the most blocks of columns that the head computes."""

LIMIT_FUNCTION = f"""
util.global private mutable @{BLOCK_LIMIT} = {2**31 - 1} : index
util.func public @{LIMIT_LOGITS}(%count: i32) {{
  %width = arith.constant {ROW_PADDING} : index
  %columns = arith.index_cast %count : i32 to index
  %blocks = arith.ceildivui %columns, %width : index
  util.global.store %blocks, @{BLOCK_LIMIT} : index
  util.return
}}
"""


@dataclass(frozen=True)
class Head:
    """Says that a matmul's only output is the step's logits. The module then needs `LIMIT_FUNCTION`."""
