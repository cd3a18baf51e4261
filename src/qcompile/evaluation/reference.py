"""The source model's logits. Each window's are computed once, and kept in the user's cache folder."""

from __future__ import annotations

import hashlib
import io
import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import platformdirs
from numpy.typing import NDArray

from qcompile.compiler.sources.adapter import Adapter
from qcompile.compiler.sources.model_source import ModelSource
from qcompile.compiler.sources.prequantized.config_files import read_settings
from qcompile.compiler.sources.prequantized.schemes import read_scheme
from qcompile.errors import ModelError
from qcompile.evaluation.scores import scored
from qcompile.files import write_whole
from qcompile.progress import progress_bar

if TYPE_CHECKING:
    from qcompile.compiler.frontends.language.float_model import FloatModel
    from qcompile.compiler.sources.parameters import Parameter
    from qcompile.compiler.sources.transformers_types import HfConfig

_WINDOWS_AT_ONCE = 4
_LOWEST_LOGIT = -6e4  # Within f16's range.


class Reference:
    """The model that an artifact is compared with. It is loaded, and torch imported, only once it has to run."""

    def __init__(self, source: ModelSource, adapter: Adapter | None = None) -> None:
        self._source = source
        self._adapter = adapter
        self._folder = source.at_hand() or source.fetch()
        self.identity = msgspec.structs.replace(source.describe(self._folder), requested_revision=None)
        self.settings = read_settings(self._folder)

    @cached_property
    def _config(self) -> HfConfig:
        from qcompile.compiler.frontends.language.config import load_config

        return load_config(self._folder)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        from qcompile.compiler.frontends.language.tensors import meta_model, read_parameters
        from qcompile.compiler.sources.lora import merged

        shards = self._source.fetch_shards(self._source.fetch())
        model = meta_model(self._config)
        parameters = read_parameters(model, shards, read_scheme(self.settings))
        if self._adapter:
            return merged(parameters, self._adapter, model)
        return parameters

    @cached_property
    def model(self) -> FloatModel:
        from qcompile.compiler.frontends.language.float_model import FloatModel

        return FloatModel(self._config, self.parameters)

    def _path(self, window: NDArray[np.int64]) -> Path:
        inputs: list[object] = [self.identity, window.tolist()]
        if self._adapter:
            inputs.append(self._adapter.digest)
        key = hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()
        return platformdirs.user_cache_path("qcompile") / "reference" / f"{key}.npy"

    def logits(self, windows: NDArray[np.int64]) -> Iterator[NDArray[np.float16]]:
        """Return the logits of each window's scored positions, computing those that are not saved.

        Each row is shifted so that its largest is 0, which makes f16 exact where it matters.
        """
        missing = [window for window in windows if not self._is_saved(window)]
        if missing:
            self._compute(np.array(missing))
        return (np.load(self._path(window)) for window in windows)

    def _is_saved(self, window: NDArray[np.int64]) -> bool:
        try:
            np.load(self._path(window), mmap_mode="r")
        except (OSError, ValueError, EOFError):
            return False
        return True

    def _compute(self, windows: NDArray[np.int64]) -> None:
        """Run the model in fp32 over these windows, and save their logits."""
        import torch

        folder = self._path(windows[0]).parent
        folder.mkdir(parents=True, exist_ok=True)
        logging.getLogger("qcompile").info("running %s in fp32. Its results are kept in %s", self._source.name, folder)
        batches = torch.split(torch.from_numpy(windows), _WINDOWS_AT_ONCE)
        bar = progress_bar("reference", len(batches) * len(self.model.blocks), " blocks")

        def count_block(
            index: int, block: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor
        ) -> torch.Tensor:
            bar.update()
            return block(hidden)

        length = windows.shape[1]
        last_positions = length - scored(length).start
        with bar, torch.no_grad(), self.model.watched(None, count_block):
            for batch in batches:
                batch_logits = self.model.logits(batch, last_positions)[:, :-1]  # No token follows the last.
                for window, logits in zip(batch, batch_logits, strict=True):
                    if not logits.isfinite().all():
                        raise ModelError(f"{self._source.name} gives NaN or infinity in fp32. Use another copy")
                    shifted = logits - logits.amax(-1, keepdim=True)
                    self._save(window.numpy(), shifted.clamp_min(_LOWEST_LOGIT).half().numpy())

    def _save(self, window: NDArray[np.int64], logits: NDArray[np.float16]) -> None:
        content = io.BytesIO()
        np.save(content, logits)
        write_whole(self._path(window), content.getvalue())
