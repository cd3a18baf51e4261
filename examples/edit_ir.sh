#!/usr/bin/env bash
# Looks at one block of a model's IR, edits the IR, and builds from the edit. Usage: edit_ir.sh MODEL
set -euo pipefail

artifact=$(qcompile "$1" --precision fp32 --dump-passes passes)
qcompile inspect "$artifact" --ir linalg --layer 0 > block.mlir
qcompile run "$artifact" -p "The" -n 8 --json

# Each gated activation now multiplies by 1 + exp(-x), instead of dividing by it.
sed '/func.func private @.*_gated_activation/,/return/ s/arith.divf/arith.mulf/' "$artifact/ir/linalg.mlir" > edited.mlir
qcompile rebuild "$artifact" --from-ir edited.mlir > /dev/null
qcompile run "$artifact" -p "The" -n 8 --json
