"""transformers' model in fp32, with each matrix read from the checkpoint only while it is used."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qcompile.compiler.frontends.language.tensors import is_experts, meta_model, set_tensor
from qcompile.compiler.sources.parameters import Parameter

Observer = Callable[[str, Tensor, Tensor], None]
"""Takes a matrix's stored name, the rows or tokens that it was given, and its result."""
AroundBlock = Callable[[int, Callable[[Tensor], Tensor], Tensor], Tensor]
"""Takes a block's index, the block and its input, and returns its output."""

_WEIGHTS_AT_ONCE = 2**26


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As a 1 x 1 convolution, which torch gives to oneDNN. On AMD CPUs that is nearly twice as fast as its matmul."""
    image = rows.reshape(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
    parts = torch.split(weight, max(1, _WEIGHTS_AT_ONCE // weight.shape[1]))
    found = [nn.functional.conv2d(image, part.float()[:, :, None, None]).permute(0, 2, 3, 1) for part in parts]
    product = (torch.cat(found, -1) if found[1:] else found[0]).reshape(*rows.shape[:-1], -1)
    return product if bias is None else product + bias


class Unread(Tensor):
    """Stands for a parameter. Whatever the model's code does with it reads it, and then lets it go."""

    parameter: Parameter
    observe: Observer

    @classmethod
    def of(cls, parameter: Parameter, observe: Observer = lambda *_: None) -> "Unread":
        tensor: Unread = Tensor._make_wrapper_subclass(cls, parameter.shape, dtype=parameter.dtype)
        tensor.parameter, tensor.observe = parameter, observe
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and isinstance(weight := args[1], Unread):
            operand, result = args[0], linear(args[0], weight.parameter.read(), *args[2:], **kwargs or {})
        elif func is torch.addmm and isinstance(weight := args[2], Unread) and not kwargs:
            operand, result = args[1], linear(args[1], weight.parameter.read().T, args[0])
        elif func is nn.functional.embedding and isinstance(weight := args[1], Unread):
            operand, result = args[0], weight.parameter.read()[args[0]].float()
        else:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        weight.observe(weight.parameter.name, operand, result)
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Unread, lambda each: each.parameter.values(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Stack:
    """The experts' matrices, in the checkpoint's type until one is taken."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, index: Any) -> Tensor:
        return self._tensor[index].float()


def _with_stacks(module: Any, forward: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """Reads each stack once for all the experts."""
    unread = {name: each for name, each in module._parameters.items() if isinstance(each, Unread)}
    module._parameters |= {name: _Stack(each.parameter.read()) for name, each in unread.items()}
    try:
        return forward(*arguments, **options)
    finally:
        module._parameters |= unread


class FloatModel:
    def __init__(self, config: Any, parameters: Mapping[str, Parameter]) -> None:
        text = config.get_text_config()
        # transformers' default attention silently leaves out a soft cap.
        self._model = model = meta_model(config, "eager" if getattr(text, "attn_logit_softcapping", None) else None)
        self._observe: Observer = lambda *_: None
        self._around: AroundBlock = lambda _, run, hidden: run(hidden)
        self._after_hidden: list[tuple[Any, ...] | None] = []
        """What else the last block that ran gave, if it gave a tuple."""
        for name, parameter in parameters.items():
            is_small = len(parameter.shape) < 2
            tensor = parameter.values() if is_small else Unread.of(parameter, lambda *seen: self._observe(*seen))
            set_tensor(model, name, tensor)
        for module in filter(is_experts, model.modules()):
            module.forward = partial(_with_stacks, module, module.forward)
        decoder, names = model.get_decoder(), {module: name for name, module in model.named_modules()}
        lists = [each for each in (*decoder.modules(), *model.modules()) if isinstance(each, nn.ModuleList)]
        self.blocks: list[str] = [names[block] for block in (lists[0] if lists else [])]
        for index, block in enumerate(map(model.get_submodule, self.blocks)):
            block.forward = partial(self._block, index, block.forward)

    def _block(self, index: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        def run(hidden: Tensor) -> Tensor:
            found = forward(hidden, *arguments[1:], **options)
            self._after_hidden = [found[1:] if isinstance(found, tuple) else None]
            result: Tensor = found[0] if isinstance(found, tuple) else found
            return result

        given = arguments[0] if arguments else options.pop("hidden_states")
        hidden = self._around(index, run, given)
        if not self._after_hidden:
            run(given)
        return hidden if self._after_hidden[0] is None else (hidden, *self._after_hidden[0])

    @contextmanager
    def watched(self, observe: Observer | None, around: AroundBlock) -> Iterator[None]:
        usual = self._observe, self._around
        self._observe, self._around = observe or self._observe, around
        try:
            yield
        finally:
            self._observe, self._around = usual

    def logits(self, windows: Tensor, last: int) -> Tensor:
        """Of each window's last positions, as `[windows, last, vocabulary]`."""
        logits: Tensor = self._model(input_ids=windows, use_cache=False, logits_to_keep=last).logits
        return logits[:, -last:]
