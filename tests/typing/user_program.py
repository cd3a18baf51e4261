"""What a type checker makes of the public API. mypy checks this file, and nothing runs it."""

from pathlib import Path
from typing import assert_type

import qcompile


def generate(model_id: str) -> None:
    artifact = assert_type(qcompile.compile(model_id), Path)
    model = assert_type(qcompile.load(artifact, context=512, kind=qcompile.Model), qcompile.Model)
    assert_type(model.generate("Why?", 8, temperature=0.5), qcompile.Result)
    assert_type(model.generate(["Why?", "How?"]), list[qcompile.Result])
    assert_type(next(model.generate_iter(["Why?"])), qcompile.Result | qcompile.QcompileError)
    assert_type(next(model.stream([{"role": "user", "content": "Why?"}])), str)


def load_either_kind(artifact: Path) -> None:
    assert_type(qcompile.load(artifact, threads=1, kind=qcompile.Module), qcompile.Module)
    loaded = assert_type(qcompile.load(artifact), qcompile.Model | qcompile.Module | qcompile.Encoder)
    if isinstance(loaded, qcompile.Model):
        assert_type(loaded.generate([1, 2]).text, str)


def make_mistakes(artifact: Path) -> None:
    """In strict mode, mypy reports an `ignore` that has no error to hide."""
    qcompile.lode(artifact)  # type: ignore[attr-defined]
    qcompile.load(artifact, kind=qcompile.Model).genrate("Why?")  # type: ignore[attr-defined]
