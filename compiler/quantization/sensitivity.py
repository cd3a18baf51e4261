"""Estimates the KL divergence that each matrix's error adds, for all of them in one backward pass.

To second order it is half the mean square of the change in a sampled token's log-probability, and that change is
the gradient at a layer's output times the error there. A row's error adds up over a window's positions, while
different rows' errors are independent: so each row's sum is squared on its own.
"""

from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qcompile.compiler.frontends.language.float_model import FloatModel, linear
from qcompile.progress import progress_bar

MOST_WINDOWS = 4


def added_divergence(
    model: FloatModel, windows: Tensor, names: Collection[str], error_of: Callable[[str], Tensor]
) -> dict[str, float]:
    """`error_of(name)` is the stored matrix minus the original. Each window's second half is scored."""
    windows, totals = windows[:MOST_WINDOWS], defaultdict[str, float](float)
    bar = progress_bar("measure", 2 * len(model.blocks), " blocks")

    def observe(name: str, operand: Tensor, result: Tensor) -> None:
        def add(gradient: Tensor) -> None:
            error = error_of(name)
            change = linear(operand.detach(), error) if operand.is_floating_point() else error[operand]
            by_window = (gradient * change).reshape(len(windows), -1, gradient.shape[-1])
            totals[name] += float(by_window.sum(1).square().sum())

        if not operand.is_floating_point():
            result.requires_grad_()
        if name in names and result.requires_grad:
            result.register_hook(add)  # type: ignore[no-untyped-call]

    def through_block(index: int, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Only the block's input is kept. It runs again in the backward pass, and is observed then."""
        bar.update()
        hidden.register_hook(lambda _: bar.update() and None)  # type: ignore[no-untyped-call]
        result: Tensor = checkpoint(run, hidden, use_reentrant=True)
        return result

    with bar, torch.enable_grad(), model.watched(observe, through_block):
        logits = model.logits(windows, windows.shape[1] // 2).flatten(0, 1)
        sampled = torch.multinomial(logits.detach().softmax(-1), 1, generator=torch.Generator().manual_seed(0))
        nn.functional.cross_entropy(logits, sampled[:, 0], reduction="sum").backward()  # type: ignore[no-untyped-call]
    return {name: totals[name] / (2 * len(logits)) for name in names}
