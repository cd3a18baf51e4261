"""transformers' model in fp32, with each matrix read from the checkpoint only while it is used."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qcompile.compiler.frontends.language.tensors import is_experts, meta_model, set_tensor
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.sources.transformers_types import HfConfig, HfModel, HfModule

Observer = Callable[[str, Tensor, Tensor], None]
"""Takes a matrix's stored name, the rows or tokens that it was given, and its result."""
AroundBlock = Callable[[int, Callable[[Tensor], Tensor], Tensor], Tensor]
"""Takes a block's index, the block and its input, and returns its output."""

_TorchArgument: TypeAlias = Any
"""An argument of whichever torch function or `forward` is being intercepted."""
_BlockResult = Tensor | tuple[Tensor, *tuple[object, ...]]
"""The hidden state, which some models' blocks return as the first item of a tuple."""

Linear = Callable[..., Tensor]
"""A function with the arguments of `linear`."""

_VIEWS = re.compile(r"(\.transpose\(.*|\[.*)\Z")
"""What `matrix_uses.py` adds to the name of a part of a stack."""
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_WEIGHTS_AT_ONCE = 2**26
"""How many weights of a matrix are converted to fp32 at a time."""


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `rows @ weight.T + bias` in fp32.

    It runs as a 1 x 1 convolution, which torch gives to oneDNN. On AMD CPUs that is nearly twice as fast as its matmul.
    """
    image = rows.reshape(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
    outputs_at_once = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
    products = []
    for chunk in torch.split(weight, outputs_at_once):
        convolved = nn.functional.conv2d(image, chunk.float()[:, :, None, None])
        products.append(convolved.permute(0, 2, 3, 1))
    product = torch.cat(products, -1) if len(products) > 1 else products[0]
    product = product.reshape(*rows.shape[:-1], -1)
    return product if bias is None else product + bias


def quick_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `linear` to bf16's digits where the CPU has instructions for that, which more than doubles its speed."""
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        return linear(rows, weight, bias)
    product = (rows.bfloat16() @ weight.bfloat16().T).float()
    return product if bias is None else product + bias


def _observe_nothing(name: str, operand: Tensor, result: Tensor) -> None:
    pass


def _run_block(index: int, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    return run(hidden)


class Unread(Tensor):
    """A tensor without data that stands for a parameter. Each op on it reads the parameter, and then lets it go."""

    parameter: Parameter
    observe: Observer
    multiply: Linear

    @classmethod
    def of(cls, parameter: Parameter, observe: Observer = _observe_nothing, multiply: Linear = linear) -> "Unread":
        """Make the stand-in. `observe` sees each use of it as a linear layer's or an embedding's matrix."""
        tensor: Unread = Tensor._make_wrapper_subclass(cls, parameter.shape, dtype=parameter.dtype)
        tensor.parameter = parameter
        tensor.observe = observe
        tensor.multiply = multiply
        return tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[_TorchArgument] = (),
        kwargs: Mapping[str, _TorchArgument] | None = None,
    ) -> object:
        """Run and observe linear layers and embeddings, without converting their whole matrix to fp32."""
        kwargs = kwargs or {}
        if func is nn.functional.linear and isinstance(args[1], Unread):
            operand, weight, *optional_bias = args
            result = weight.multiply(operand, weight.parameter.read(), *optional_bias, **kwargs)
        elif func is torch.addmm and isinstance(args[2], Unread) and not kwargs:  # transformers' Conv1D.
            bias, operand, weight = args
            result = weight.multiply(operand, weight.parameter.read().T, bias)
        elif func in _MATMULS and isinstance(args[1], Unread) and args[1].ndim == 2 and not kwargs:
            operand, weight = args
            result = weight.multiply(operand, weight.parameter.read().T)
        elif func in _MATMULS and isinstance(args[0], Unread) and args[0].ndim == 2 < args[1].ndim and not kwargs:
            weight = args[0]
            operand = args[1].mT
            result = weight.multiply(operand, weight.parameter.read())
            weight.observe(weight.parameter.name, operand, result)
            return result.mT
        elif func is nn.functional.embedding and isinstance(args[1], Unread):
            operand, weight, *_ = args
            result = weight.parameter.read()[operand].float()
        else:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        weight.observe(weight.parameter.name, operand, result)
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[_TorchArgument] = (),
        kwargs: Mapping[str, _TorchArgument] | None = None,
    ) -> object:
        """Run any other op on the parameters' values."""
        values, keywords = tree_map_only(Unread, lambda unread: unread.parameter.values(), (args, kwargs or {}))
        return func(*values, **keywords)


def expert_name(stack: str, expert: int) -> str:
    """Return the name under which an observer sees one expert's matrix."""
    return f"{stack}#{expert}"


def stack_of_expert(name: str) -> str:
    """Undo `expert_name`. Any other name stays as it is."""
    return name.partition("#")[0]


def whole_stack(name: str) -> str:
    """Return the name of the model's stack of experts, of which the stored one may be a slice."""
    return _VIEWS.sub("", name)


class _ExpertStack:
    """The experts' matrices or biases, read once, and in the checkpoint's type until one is taken."""

    def __init__(self, stack: Unread) -> None:
        self._stack = stack
        self._tensor = stack.parameter.read()

    def __getitem__(self, expert: int | Tensor) -> Tensor:
        tensor = self._tensor[expert].float()
        if tensor.ndim != 2:
            return tensor
        name = expert_name(self._stack.parameter.name, int(expert))
        return Unread.of(Parameter.of(name, tensor, is_constant=True), self._stack.observe, self._stack.multiply)


def _forward_experts(module: HfModule, forward: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    """Run a mixture of experts, reading each stack of matrices once and not once for each expert."""
    unread = {name: tensor for name, tensor in module._parameters.items() if isinstance(tensor, Unread)}
    module._parameters |= {name: _ExpertStack(tensor) for name, tensor in unread.items()}
    try:
        return forward(*args, **kwargs)
    finally:
        module._parameters |= unread


def block_paths(model: HfModel) -> list[str]:
    """Name the model's blocks: the members of the first `ModuleList` in its decoder, or else anywhere in it."""
    paths = {module: path for path, module in model.named_modules()}
    for module in (*model.get_decoder().modules(), *model.modules()):
        if isinstance(module, nn.ModuleList):
            return [paths[block] for block in module]
    return []


class FloatModel:
    """The unquantized model, for checks, calibration and evaluation. `watched` opens its blocks and matrices."""

    def __init__(self, config: HfConfig, parameters: Mapping[str, Parameter]) -> None:
        # transformers' default attention silently leaves out a soft cap.
        has_soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention = "eager" if has_soft_cap else None
        self._model = meta_model(config, attention)
        self._observe: Observer = _observe_nothing
        self._around: AroundBlock = _run_block
        self._linear: Linear = linear
        self._has_run_a_block = False
        self._extra_results: tuple[object, ...] | None = None
        """What the last block that ran returned after its hidden state, or None if it returned no tuple."""

        for name, parameter in parameters.items():
            is_small = len(parameter.shape) < 2
            tensor = parameter.values() if is_small else Unread.of(parameter, self._notify_observer, self.linear)
            set_tensor(self._model, name, tensor)
        for module in self._model.modules():
            if is_experts(module):
                module.forward = partial(_forward_experts, module, module.forward)

        self.blocks = block_paths(self._model)
        """The module path of each block, in order."""
        for index, path in enumerate(self.blocks):
            block = self._model.get_submodule(path)
            block.forward = partial(self._forward_block, index, block.forward)

    @contextmanager
    def watched(self, observe: Observer | None, around: AroundBlock) -> Iterator[None]:
        """Call `observe` after each use of a matrix, and `around` in place of each block, until the context ends."""
        previous_observe = self._observe
        previous_around = self._around
        self._observe = observe or previous_observe
        self._around = around
        try:
            yield
        finally:
            self._observe = previous_observe
            self._around = previous_around

    @contextmanager
    def in_quick_arithmetic(self) -> Iterator[None]:
        """Multiply by `quick_linear` until the context ends, which is exact enough for statistics."""
        self._linear = quick_linear
        try:
            yield
        finally:
            self._linear = linear

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute `rows @ weight.T + bias` as the model's layers do."""
        return self._linear(rows, weight, bias)

    def logits(self, windows: Tensor, last: int) -> Tensor:
        """Return the logits of each window's `last` positions, as `[windows, last, vocabulary]`."""
        logits: Tensor = self._model(input_ids=windows, use_cache=False, logits_to_keep=last).logits
        return logits[:, -last:]

    def head_inputs(self, windows: Tensor) -> Tensor | None:
        """Return the rows that the head would get, or None if it is no module. Only one's logits are computed."""
        given: list[Tensor] = []

        def keep(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            given.append(arguments[0])
            return arguments[0][:, -1:]

        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(keep) if head else nullcontext():
            self.logits(windows, last=windows.shape[1] if head else 1)
        return given[0].flatten(0, -2) if len(given) == 1 else None

    def _notify_observer(self, name: str, operand: Tensor, result: Tensor) -> None:
        self._observe(name, operand, result)

    def _forward_block(
        self, index: int, forward: Callable[..., _BlockResult], *args: _TorchArgument, **kwargs: _TorchArgument
    ) -> _BlockResult:
        """Give a block to the `AroundBlock` hook as a function of the hidden state alone."""

        def run(hidden: Tensor) -> Tensor:
            result = forward(hidden, *args[1:], **kwargs)
            self._has_run_a_block = True
            if isinstance(result, tuple):
                self._extra_results = result[1:]
                return result[0]
            self._extra_results = None
            return result

        block_input = args[0] if args else kwargs.pop("hidden_states")
        hidden = self._around(index, run, block_input)
        if not self._has_run_a_block:  # The hook skipped it, but only a run shows the form of a block's result.
            run(block_input)
        if self._extra_results is None:
            return hidden
        return (hidden, *self._extra_results)
