"""The source model's logits. Each window's are computed once, and kept in the user's cache folder."""

from __future__ import annotations

import hashlib
import io
import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

_WINDOWS_AT_ONCE = 4


class Reference:
    def __init__(self, source: ModelSource, adapter: Adapter | None = None) -> None:
        self._source, self._adapter = source, adapter
        self._folder = source.at_hand() or source.fetch()
        self.identity = msgspec.structs.replace(source.describe(self._folder), requested_revision=None)
        self.settings = read_settings(self._folder)

    @cached_property
    def _config(self) -> Any:
        from qcompile.compiler.frontends.language.config import load_config

        return load_config(self._folder)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        from qcompile.compiler.frontends.language.tensors import find_parameters, meta_model
        from qcompile.compiler.sources.checkpoint import Checkpoint
        from qcompile.compiler.sources.lora import merged

        checkpoint = Checkpoint(self._source.fetch_shards(self._source.fetch()))
        found = find_parameters(model := meta_model(self._config), checkpoint, read_scheme(self.settings))
        return merged(found, self._adapter, model) if self._adapter else found

    @cached_property
    def model(self) -> FloatModel:
        from qcompile.compiler.frontends.language.float_model import FloatModel

        return FloatModel(self._config, self.parameters)

    def _path(self, window: NDArray[np.int64]) -> Path:
        adapter = [self._adapter.digest] if self._adapter else []
        key = hashlib.sha256(msgspec.json.encode([self.identity, window.tolist(), *adapter])).hexdigest()
        return platformdirs.user_cache_path("qcompile") / "reference" / f"{key}.npy"

    def logits(self, windows: NDArray[np.int64]) -> Iterator[NDArray[np.float16]]:
        """Of each window's scored positions. Each row's largest is 0, so f16 is exact where it matters."""
        if missing := [window for window in windows if self._saved(window) is None]:
            self._compute(np.array(missing))
        return (np.load(self._path(window)) for window in windows)

    def _saved(self, window: NDArray[np.int64]) -> object:
        try:
            return np.load(self._path(window), mmap_mode="r")
        except (OSError, ValueError, EOFError):
            return None

    def _compute(self, windows: NDArray[np.int64]) -> None:
        import torch

        folder = self._path(windows[0]).parent
        folder.mkdir(parents=True, exist_ok=True)
        logging.getLogger("qcompile").info("running %s in fp32. Its results are kept in %s", self._source.name, folder)
        batches = torch.split(torch.from_numpy(windows), _WINDOWS_AT_ONCE)
        bar = progress_bar("reference", len(batches) * len(self.model.blocks), " blocks")

        def counted(index: int, run: Any, hidden: torch.Tensor) -> Any:
            bar.update()
            return run(hidden)

        with bar, torch.no_grad(), self.model.watched(None, counted):
            for batch in batches:
                last = windows.shape[1] - scored(windows.shape[1]).start
                for window, logits in zip(batch, self.model.logits(batch, last)[:, :-1], strict=True):
                    if not logits.isfinite().all():
                        raise ModelError(f"{self._source.name} gives NaN or infinity in fp32. Use another copy")
                    content = io.BytesIO()
                    np.save(content, (logits - logits.amax(-1, keepdim=True)).clamp_min(-6e4).half().numpy())
                    write_whole(self._path(window.numpy()), content.getvalue())
