"""A loaded embedding model or cross-encoder: what `qcompile.load` returns for one."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from qcompile.errors import InputError
from qcompile.runtime.encoder_instance import EncoderInstance
from qcompile.runtime.encoding.pooling import Floats


class Encoder:
    """An embedding model or a cross-encoder, made by `qcompile.load`. Several threads may use one at once."""

    def __init__(self, path: Path, threads: int | None, device: str | None) -> None:
        self._instance = instance = EncoderInstance(path, threads, device)
        self.task = instance.task
        self.context = instance.context
        self.prompts = dict(instance.prompts)
        self.device = instance.device
        self.threads = instance.threads

    def embed(
        self,
        texts: str | Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """Return a vector for each text or list of token ids, as `[texts, width]`. A string alone gives one vector.

        `prompt`, or the model's own of the name `prompt_name`, goes before each text.
        With `dimensions`, a vector is cut to so many and scaled to a length of 1.
        """
        listed = [texts] if isinstance(texts, str) else _listed(texts)
        vectors = self._instance.embed(listed, prompt_name, prompt, dimensions).values
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Iterable[str]) -> Floats:
        """Return each document's score for the query, in the documents' order. A higher one is more relevant."""
        return self._instance.rerank(query, _listed(documents)).values


def _listed(texts: object) -> list[object]:
    if isinstance(texts, str | bytes | dict) or not isinstance(texts, Iterable):
        raise InputError(f"give the texts as a list, not as {type(texts).__name__}")
    return list(texts)
