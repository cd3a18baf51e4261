"""Compares engines in paired rounds, so that a drift in the machine's speed favours none of them."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import TypeVar

_Item = TypeVar("_Item")


def in_turn(items: Iterable[_Item], round_index: int) -> list[_Item]:
    """Return the order for one round: forwards in even rounds, and backwards in odd ones."""
    order = list(items)
    if round_index % 2:
        order.reverse()
    return order


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Divide two engines' figures within each round."""
    return [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]


def speed_up_cell(speed_ups: Sequence[float]) -> str:
    """Print the median of the rounds' speed-ups, with their range, as Markdown."""
    return f"**{median(speed_ups):.2f}x** ({min(speed_ups):.2f} to {max(speed_ups):.2f})"
