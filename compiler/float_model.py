"""transformers' model in fp32, with each matrix read from the checkpoint only while it is used."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from qcompile.compiler.parameters import Parameter, meta_model

Observer = Callable[[str, Tensor, Tensor], None]
"""Takes a matrix's stored name, the rows or tokens that it was given, and its result."""
AroundBlock = Callable[[int, Callable[[Tensor], Tensor], Tensor], Tensor]
"""Takes a block's index, the block and its input, and returns its output."""


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As a 1 x 1 convolution, which torch gives to oneDNN. On AMD CPUs that is nearly twice as fast as its matmul."""
    image = rows.reshape(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
    return nn.functional.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)


class FloatModel:
    def __init__(self, config: Any, parameters: Mapping[str, Parameter]) -> None:
        self._model = model = meta_model(copy.deepcopy(config), "sdpa")
        self._observe: Observer = lambda *_: None
        self._around: AroundBlock = lambda _, run, hidden: run(hidden)
        for name, module in list(model.named_modules()):
            is_matrix = isinstance(module, nn.Linear | nn.Embedding)
            for key, _ in list(module.named_parameters(recurse=False)):
                if is_matrix and key == "weight":
                    module.forward = partial(self._multiply, module, parameters[f"{name}.{key}"])
                else:
                    setattr(module, key, nn.Parameter(parameters[f"{name}.{key}"].values(), requires_grad=False))
            if hasattr(module, "inv_freq"):
                model.set_submodule(name, type(module)(module.config))
        lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
        self.blocks = next(each for each in lists if len(each) == config.num_hidden_layers)
        for index, block in enumerate(self.blocks):
            block.forward = partial(self._block, index, block.forward)

    def _multiply(self, layer: nn.Linear | nn.Embedding, weight: Parameter, operand: Tensor) -> Tensor:
        if isinstance(layer, nn.Embedding):
            result = weight.read()[operand].float()
        else:
            result = linear(operand, weight.values(), layer.bias)
        self._observe(weight.name, operand, result)
        return result

    def _block(self, index: int, forward: Callable[..., Tensor], hidden: Tensor, **options: Any) -> Tensor:
        return self._around(index, partial(forward, **options), hidden)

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
        return logits
