"""Rotates blocks of each matrix's inputs by a Hadamard matrix, which spreads an outlier over its whole group.

The rotation is its own inverse, so the product stays the same if the weights' columns are rotated too.
"""

import math
from collections import defaultdict

from torch.fx import Node

from qcompile.compiler.graph.nodes import find_ops, insert_op, stored_name
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops.matrices import Embedding, Matmul
from qcompile.compiler.ops.rows import Hadamard
from qcompile.compiler.weights.activation_groups import activation_group_size

_LARGEST_BLOCK = 64


def rotation_blocks(skeleton: Skeleton) -> dict[str, int]:
    """Return the size of the blocks in which each matrix is to be rotated.

    Experts are left out, and so is an embedding that is not also the head.
    """
    matrices = skeleton.matrices
    readers: defaultdict[Node, list[str]] = defaultdict(list)
    for matmul in find_ops(skeleton.graph, Matmul).values():
        name = stored_name(matmul.rhs)
        if matrices[name].format.traits.takes_group_size:
            readers[matmul.lhs].append(name)

    blocks: dict[str, int] = {}
    for names in readers.values():
        # A CPU rotates a group of activations as it quantizes them, so a block must lie within one.
        block = math.gcd(_LARGEST_BLOCK, activation_group_size(*(matrices[name].format for name in names)))
        if matrices[names[0]].inputs % block == 0:
            blocks |= dict.fromkeys(names, block)
    return blocks


def rotate_inputs(skeleton: Skeleton, blocks: dict[str, int]) -> None:
    """q(x), k(x)  ->  y = hadamard(x); q(y), k(y), for the matrices in `blocks`

    A row that is looked up in one of them is rotated back.
    """
    rotated: dict[tuple[Node, int], Node] = {}
    for node, matmul in find_ops(skeleton.graph, Matmul).items():
        if block := blocks.get(stored_name(matmul.rhs)):
            if (matmul.lhs, block) not in rotated:
                rotated[matmul.lhs, block] = insert_op(node, Hadamard(rows=matmul.lhs, block=block))
            node.replace_input_with(matmul.lhs, rotated[matmul.lhs, block])
    for node, lookup in find_ops(skeleton.graph, Embedding).items():
        if block := blocks.get(stored_name(lookup.rhs)):
            users = list(node.users)
            restored = insert_op(node.next, Hadamard(rows=node, block=block))
            for user in users:
                user.replace_input_with(node, restored)
