"""The ops around the matmuls of a mixture of experts.

A *slot* is one of a row's choices of an expert. Sorted by expert, slots that share weights lie together.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Literal

from qcompile.compiler.mlir.builder import I32, Value
from qcompile.compiler.mlir.tensors import Tensor, empty, filled, generic, loop_index, tabulate
from qcompile.compiler.ops.op import Op, T

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ChooseExperts(Op[T], name="choose_experts"):
    """Return the `count` experts with the highest of each row's logits, best first. The lower number wins a tie."""

    logits: T
    count: int

    result_dtype = "int32"

    def result_shape(self: ChooseExperts[torch.Tensor]) -> Sequence[int]:
        return self.logits.shape[0], self.count

    def compute(self: ChooseExperts[torch.Tensor]) -> torch.Tensor:
        return self.logits.argsort(dim=1, descending=True, stable=True)[:, : self.count].int()

    def reference_body(self: ChooseExperts[Tensor]) -> Tensor:
        logits = self.logits
        code = logits.code

        def count_better(logit: Value, other: Value, total: Value) -> Value:
            wins_tie = other.equals(logit) & (loop_index(code, 2) < loop_index(code, 1))
            return ((other > logit) | wins_tie).select(total + 1, total)

        def find_expert(rank: Value, found: Value) -> Value:
            has_this_rank = rank.equals(loop_index(code, 1).to(I32))
            return found.max(has_this_rank.select(loop_index(code, 2).to(I32), 0))

        ranks = generic("ri,rj->ri", [logits, logits], filled(code, logits.sizes, 0, I32), count_better)
        return generic("ri->rk", [ranks], filled(code, [logits.sizes[0], self.count], 0, I32), find_expert)


@dataclass(frozen=True)
class ExpertShares(Op[T], name="expert_shares"):
    """Return the softmax of the logits at the result of `ChooseExperts`, `among` the chosen experts or all."""

    logits: T
    choices: T
    among: Literal["chosen", "all"]

    def result_shape(self: ExpertShares[torch.Tensor]) -> Sequence[int]:
        return self.choices.shape

    def compute(self: ExpertShares[torch.Tensor]) -> torch.Tensor:
        if self.among == "all":
            return self.logits.softmax(1).gather(1, self.choices.long())
        return self.logits.gather(1, self.choices.long()).softmax(1)

    def reference_body(self: ExpertShares[Tensor]) -> Tensor:
        code = self.logits.code
        chosen = tabulate(code, self.choices.sizes, lambda row, slot: self.logits.at(row, self.choices.at(row, slot)))
        best = tabulate(code, chosen.sizes[:1], lambda row: chosen.at(row, 0))

        def add_weight(logit: Value, highest: Value, total: Value) -> Value:
            return total + (logit - highest).apply("math.exp")

        def share(logit: Value, highest: Value, total: Value) -> Value:
            return (logit - highest).apply("math.exp") / total

        rivals = self.logits if self.among == "all" else chosen
        totals = generic("ri,r->r", [rivals, best], filled(code, best.sizes, 0.0), add_weight)
        return generic("rk,r,r->rk", [chosen, best, totals], empty(code, chosen.sizes), share)


@dataclass(frozen=True)
class SortSlots(Op[T], name="sort_slots"):
    """Sort the slots by expert. `choices` is `[rows, experts per row]`.

    The result is three lists: each slot's place in that order, and for each place its row and its expert.
    """

    choices: T

    def result_shape(self: SortSlots[torch.Tensor]) -> Sequence[int]:
        rows, per_row = self.choices.shape
        return 3, rows * per_row

    def compute(self: SortSlots[torch.Tensor]) -> torch.Tensor:
        import torch

        experts, slots = self.choices.flatten().sort(stable=True)
        lists = torch.stack([slots.argsort(), slots // self.choices.shape[1], experts])
        return lists.to(self.choices.dtype)

    def reference_body(self: SortSlots[Tensor]) -> Tensor:
        choices = self.choices
        code = choices.code
        per_row = choices.type.size(1)
        count = choices.sizes[0] * per_row
        experts = tabulate(code, [count], lambda slot: choices.at(slot // per_row, slot % per_row), I32)

        def count_earlier(expert: Value, other: Value, total: Value) -> Value:
            """Count slot j if it sorts ahead of slot i. The total is the place of slot i."""
            has_lower_expert = other < expert
            wins_tie = other.equals(expert) & (loop_index(code, 1) < loop_index(code, 0))
            return (has_lower_expert | wins_tie).select(total + 1, total)

        def find_slot(place: Value, total: Value) -> Value:
            """Add j if slot j has place i. The total is the slot in place i."""
            is_here = place.equals(loop_index(code, 0).to(I32))
            return total + is_here.select(loop_index(code, 1).to(I32), 0)

        places = generic("i,j->i", [experts, experts], filled(code, [count], 0, I32), count_earlier)
        slots = generic("j->i", [places], filled(code, [count], 0, I32), find_slot)

        def item(which: Value, index: Value) -> Value:
            slot = slots.at(index)
            wants_place = which.equals(0)
            place = places.at(index)
            row_or_expert = which.equals(1).select(slot // per_row, experts.at(slot))
            return wants_place.select(place, row_or_expert)

        return tabulate(code, [3, count], item, I32)


@dataclass(frozen=True)
class MixSlots(Op[T], name="mix_slots"):
    """Sum the results of each row's slots, which `rows` holds in sorted order, weighted by the router's `shares`."""

    rows: T
    places: T
    """The place of each slot in the sorted order."""
    shares: T
    """The router's weight for each slot, as `[rows, experts per row]`."""

    def result_shape(self: MixSlots[torch.Tensor]) -> Sequence[int]:
        return 1, self.shares.shape[0], self.rows.shape[-1]

    def compute(self: MixSlots[torch.Tensor]) -> torch.Tensor:
        slots = self.rows[:, self.places.view(self.shares.shape)]
        return (slots * self.shares[..., None]).sum(2)

    def reference_body(self: MixSlots[Tensor]) -> Tensor:
        per_row = self.shares.type.size(1)

        def mix(batch: Value, row: Value, column: Value) -> Value:
            def term(choice: int) -> Value:
                share = self.shares.at(row, choice)
                return share * self.rows.at(batch, self.places.at(row * per_row + choice), column)

            return reduce(Value.__add__, map(term, range(per_row)))

        return tabulate(self.rows.code, [1, self.shares.sizes[0], self.rows.type.size(-1)], mix)
