"""The choice of widths within a budget, against trying every combination."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from qcompile.compiler.quantization.widths import _choices, least_error
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.runtime.artifact.formats import WeightFormat

INT4 = WeightFormat("int4", 64, "int")


def total_error(chosen, errors):
    return sum(error * (15 / (2**matrix.format.bits - 1)) ** 2 for matrix, error in zip(chosen, errors, strict=True))


@given(st.lists(st.tuples(st.integers(1, 4), st.floats(1e-4, 1)), min_size=1, max_size=3), st.floats(0, 1.1))
def test_no_choice_that_is_as_small_has_much_less_error(layers, room):
    matrices = {str(index): PackedMatrix(INT4, 64 * size, 128) for index, (size, _) in enumerate(layers)}
    errors = [error for _, error in layers]
    ladders = [_choices(matrix) for matrix in matrices.values()]
    least, most = (sum(ladder[end].bytes for ladder in ladders) for end in (0, -1))
    budget = least + room * (most - least)

    chosen = least_error(matrices, dict(zip(matrices, errors, strict=True)), budget).values()
    assert sum(matrix.bytes for matrix in chosen) <= budget
    largest_step = max(ladder[-1].bytes - ladder[-2].bytes for ladder in ladders)
    for other in itertools.product(*ladders):
        if sum(matrix.bytes for matrix in other) <= budget - largest_step:
            assert total_error(chosen, errors) <= total_error(other, errors) * 1.000001


def test_small_groups_leave_only_4_and_8_bits():
    matrix = PackedMatrix(WeightFormat("int4", 16, "int"), 64, 128)
    assert [choice.format.bits for choice in _choices(matrix)] == [4, 8]
