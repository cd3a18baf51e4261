"""Exports transformers' own vision tower and projector, as a module from one tile's pixels to its rows."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress

import torch
from torch import Tensor, nn

from qcompile.compiler.frontends.images.processor import CannotReadImages
from qcompile.compiler.frontends.language.tensors import meta_model, set_tensor
from qcompile.compiler.frontends.modules.export import ExportedModule, export_module
from qcompile.compiler.graph.nodes import sizes
from qcompile.compiler.passes.constants import fold_constants
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.sources.transformers_types import HfConfig, HfModel
from qcompile.errors import CompileError, first_line

_TOLERANCE = 1e-3


class _ImageFeatures(nn.Module):
    """Calls the method by which the model itself gets a picture's rows."""

    def __init__(self, model: HfModel, tile_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.model = model
        self.tile_shape = tile_shape

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.model.get_image_features(pixel_values=pixels.view(self.tile_shape), return_dict=True)
        rows: Tensor = features.pooler_output[0]
        return rows.flatten(0, -2)


class _InTurn(nn.Module):
    """Calls the modules that that method calls, each on the last one's result.

    It stands in for a method that cannot be exported, since it looks for the tiles that are only padding.
    """

    def __init__(self, model: HfModel, paths: list[str]) -> None:
        super().__init__()
        self.model = model
        self.paths = paths

    def forward(self, pixels: Tensor) -> Tensor:
        rows = pixels
        for path in self.paths:
            result = self.model.get_submodule(path)(rows)
            rows = result if isinstance(result, Tensor) else result[0]
        return rows.flatten(0, -2)


@torch.no_grad()
def export_tower(config: HfConfig, parameters: Mapping[str, Parameter], tile_shape: tuple[int, ...]) -> ExportedModule:
    """Export the vision side of the model that has these `parameters`."""
    model = _without_text_weights(config, parameters)
    pixels = torch.randn(1, *tile_shape[-3:], generator=torch.Generator().manual_seed(0))
    own_method = _ImageFeatures(model, tile_shape)
    try:
        with suppress(CompileError):
            return _exported(own_method, pixels)
        expected, paths = _traced_call(own_method, pixels)
        in_turn = _InTurn(model, paths)
        if not (in_turn(pixels) - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            raise CompileError("its tower and its projector alone give other rows")
        return _exported(in_turn, pixels)
    except Exception as error:  # The model's code raises errors of all kinds.
        raise CannotReadImages(f"its vision tower cannot be exported ({first_line(error)})") from error


def _exported(module: nn.Module, pixels: Tensor) -> ExportedModule:
    exported = export_module(module, (pixels,), None, "model.")
    fold_constants(exported.skeleton)
    if any(isinstance(size, str) for node in exported.skeleton.graph.nodes for size in sizes(node) or ()):
        raise CompileError("a size in it depends on the pixels")
    return exported


def _without_text_weights(config: HfConfig, parameters: Mapping[str, Parameter]) -> HfModel:
    """Build the model, and read all its weights but those of the text model, which get a single number each."""
    model = meta_model(config)
    text_modules = (model.get_decoder(), model.get_output_embeddings())
    text_paths = tuple(f"{path}." for path, module in model.named_modules() if module in text_modules)
    for name, parameter in parameters.items():
        is_text = name.startswith(text_paths)
        tensor = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape) if is_text else parameter.values()
        set_tensor(model, name, nn.Parameter(tensor, requires_grad=False))
    return model


def _traced_call(own_method: _ImageFeatures, pixels: Tensor) -> tuple[Tensor, list[str]]:
    """Return its result, and the paths of the base model's children that it called, in order."""
    paths = {module: path for path, module in own_method.model.named_modules()}
    called: list[str] = []
    with ExitStack() as hooks:
        for child in own_method.model.base_model.children():
            hooks.enter_context(child.register_forward_pre_hook(lambda module, _: called.append(paths[module])))
        return own_method(pixels), called
