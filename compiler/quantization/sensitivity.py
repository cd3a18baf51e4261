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
    """Return the KL divergence per token that each of the named matrices adds, on the second half of each window.

    `error_of(name)` is the stored matrix minus the original.
    """
    windows = windows[:MOST_WINDOWS]
    squared_changes: defaultdict[str, float] = defaultdict(float)
    bar = progress_bar("measure", 2 * len(model.blocks), " blocks")

    def observe(name: str, operand: Tensor, result: Tensor) -> None:
        is_embedding = not operand.is_floating_point()

        def accumulate(gradient: Tensor) -> None:
            error = error_of(name)
            output_error = error[operand] if is_embedding else linear(operand.detach(), error)
            by_window = (gradient * output_error).reshape(len(windows), -1, gradient.shape[-1])
            squared_changes[name] += float(by_window.sum(1).square().sum())

        if is_embedding:  # No weight asks for gradients, so they start here.
            result.requires_grad_()
        if name in names and result.requires_grad:
            result.register_hook(accumulate)  # type: ignore[no-untyped-call]

    def count_backward_block(gradient: Tensor) -> None:
        bar.update()

    def run_checkpointed(index: int, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Run a block and keep only its input. It runs again in the backward pass, and is observed then."""
        bar.update()
        hidden.register_hook(count_backward_block)  # type: ignore[no-untyped-call]
        result: Tensor = checkpoint(run, hidden, use_reentrant=True)
        return result

    with bar, torch.enable_grad(), model.watched(observe, run_checkpointed):
        logits = model.logits(windows, last=windows.shape[1] // 2).flatten(0, 1)
        generator = torch.Generator().manual_seed(0)
        sampled = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)
        loss = nn.functional.cross_entropy(logits, sampled[:, 0], reduction="sum")
        loss.backward()  # type: ignore[no-untyped-call]
    return {name: squared_changes[name] / (2 * len(logits)) for name in names}
