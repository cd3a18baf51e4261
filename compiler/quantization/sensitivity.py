"""Estimates the KL divergence that each matrix's error adds, for all of them in one backward pass.

To second order it is half the mean square of the change in a sampled token's log-probability, and that change is
the gradient at a layer's output times the error there. A row's error adds up over a window's positions, while
different rows' errors are independent: so each row's sum is squared on its own.

An expert sees too few of a window's tokens for that. Its error is taken as noise, independent for each token.
"""

from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qcompile.compiler.frontends.language.float_model import FloatModel, stack_of_expert
from qcompile.progress import progress_bar

MOST_WINDOWS = 4


def added_divergence(
    model: FloatModel,
    windows: Tensor,
    names: Collection[str],
    error_of: Callable[[str, Tensor], Tensor],
    stacks: Collection[str] = (),
) -> dict[str, float]:
    """Return the KL divergence per token that each of the named matrices adds, on the second half of each window.

    `error_of(name, operand)` is the stored matrix minus the original, which is given those rows or tokens.
    For `stacks` of experts the divergence is that of noise with a variance of 1, in one row of each expert.
    A matrix that the text never reaches is left out.
    """
    windows = windows[:MOST_WINDOWS]
    squared_changes: defaultdict[str, float] = defaultdict(float)
    bar = progress_bar("measure", 2 * len(model.blocks), " blocks")

    def observe(name: str, operand: Tensor, result: Tensor) -> None:
        is_embedding = not operand.is_floating_point()

        def accumulate(gradient: Tensor) -> None:
            error = error_of(name, operand.detach())
            output_error = error[operand] if is_embedding else model.linear(operand.detach(), error)
            by_window = (gradient * output_error).reshape(len(windows), -1, gradient.shape[-1])
            squared_changes[name] += float(by_window.sum(1).square().sum())

        def accumulate_noise(gradient: Tensor) -> None:
            by_token = gradient.square().mean(-1) * operand.detach().square().sum(-1)
            squared_changes[stack_of_expert(name)] += float(by_token.sum())

        if is_embedding:  # No weight asks for gradients, so they start here.
            result.requires_grad_()
        if name in names and result.requires_grad:
            result.register_hook(accumulate)  # type: ignore[no-untyped-call]
        elif stack_of_expert(name) in stacks and result.requires_grad:
            result.register_hook(accumulate_noise)  # type: ignore[no-untyped-call]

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
    return {name: total / (2 * len(logits)) for name, total in squared_changes.items()}
