"""`qcompile eval` against transformers' logits and torch's own losses."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from torch.nn import functional

import qcompile
from qcompile.compiler.frontends.language.float_model import FloatModel
from tiny import PROSE, expected_logits, load_transformers, save_llama, with_stored_weights

SCORED = slice(256, 511)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def evaluate(cli, text_file):
    return lambda *flags: json.loads(cli("eval", "--text", text_file, "--windows", 2, "--json", *flags).stdout)


@pytest.fixture(scope="module")
def windows(tiny_model):
    """As llama-perplexity cuts them: each starts with a BOS."""
    tokens = transformers.AutoTokenizer.from_pretrained(tiny_model)(PROSE).input_ids
    return [[1, *tokens[start + 1 : start + 512]] for start in (0, 512)]


def log_probabilities(logits_of, windows):
    return torch.cat([torch.from_numpy(logits_of(window)[SCORED]).log_softmax(-1) for window in windows])


def divergences(found, expected):
    return functional.kl_div(found, expected, reduction="none", log_target=True).sum(-1)


def test_the_figures(evaluate, tiny_model, tiny_artifact, tiny, windows):
    report = evaluate(tiny_artifact)
    right = log_probabilities(lambda window: expected_logits(tiny_model, window), windows)
    ours, following = log_probabilities(tiny.logits, windows), torch.tensor(windows)[:, 257:].flatten()
    losses, same = functional.nll_loss(ours, following, reduction="none"), (ours.argmax(-1) == right.argmax(-1)).float()
    size = (tiny_artifact / "weights.irpa").stat().st_size
    expected = {
        "tokens": 510,
        "kl_divergence": divergences(ours, right).mean(),
        "kl_divergence_stderr": divergences(ours, right).std() / 510**0.5,
        "top_token_agreement": same.mean(),
        "top_token_agreement_stderr": same.std() / 510**0.5,
        "perplexity": losses.mean().exp(),
        "perplexity_stderr": losses.mean().exp() * losses.std() / 510**0.5,
        "reference_perplexity": functional.nll_loss(right, following).exp(),
        "weights_bytes": size,
        "bits_per_weight": 8 * size / load_transformers(tiny_model).num_parameters(),
    }
    assert {key: report[key] for key in expected} == pytest.approx({k: float(v) for k, v in expected.items()}, rel=2e-3)


def test_reference_results_are_reused_and_damaged_ones_made_again(evaluate, tiny_artifact, tmp_path, monkeypatch):
    first = evaluate(tiny_artifact)
    next(tmp_path.glob("cache/**/*.npy")).write_bytes(b"\x93NUMPY")
    assert evaluate(tiny_artifact) == pytest.approx(first)
    monkeypatch.delattr(FloatModel, "logits")
    assert evaluate(tiny_artifact) == pytest.approx(first)


def test_several_artifacts_give_one_table_and_a_plot(cli, text_file, tiny_model, tiny_artifact):
    wide = qcompile.compile(tiny_model, "int8", output="$wide$")
    table = cli("eval", tiny_artifact, wide, "--text", text_file, "--windows", 1, "--plot", "error.SVG").stdout
    rows = [line.split() for line in table.splitlines() if line.startswith(("tiny ", "$wide$ "))]
    assert [row[0] for row in rows] == ["tiny", "$wide$"] and float(rows[0][9]) > 10 * float(rows[1][9])
    assert "$wide$" in Path("error.SVG").read_text() and ElementTree.parse("error.SVG").getroot().tag.endswith("svg")


def test_a_layers_estimate_is_what_rounding_it_alone_costs(evaluate, tiny_model, tiny_artifact, windows):
    layers = evaluate(tiny_artifact, "--layers")["layers"]
    assert len(layers) == 16 and layers == sorted(layers, key=lambda layer: -layer["kl_divergence"])
    model, rounded = load_transformers(tiny_model), with_stored_weights(tiny_model, tiny_artifact)
    right = log_probabilities(lambda window: expected_logits(model, window), windows)
    for layer in layers:
        weight = model.get_parameter(layer["name"])
        original, weight.data = weight.data, rounded.get_parameter(layer["name"]).data
        alone = divergences(log_probabilities(lambda window: expected_logits(model, window), windows), right)
        weight.data = original
        assert layer["kl_divergence"] == pytest.approx(float(alone.mean()), rel=0.35), layer["name"]


def test_a_moved_source_model_can_be_named(evaluate, refusal, text_file, model_copy, tiny_artifact, tmp_path):
    artifact = qcompile.compile(model_copy, output="out")
    shutil.move(model_copy, "moved")
    assert "--reference MODEL names it" in refusal("eval", artifact, "--text", text_file)
    found = evaluate(artifact, "--reference", "moved")
    assert found["kl_divergence"] == pytest.approx(evaluate(tiny_artifact)["kl_divergence"])
    other = save_llama(tmp_path / "other", vocab_size=300)
    assert "another vocabulary" in refusal("eval", artifact, "--text", text_file, "--reference", other)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("", [], "is empty"),
        ("Too short.", [], "Give at least 32"),
        (PROSE[:2000], ["--windows", 8], "windows, not 8"),
        (PROSE[:2000], ["--plot", "error.bmp"], "End its name in .png"),
        (PROSE[:2000], ["--plot", "missing/error.png"], "cannot write"),
    ],
    ids=range(5),
)
def test_what_cannot_be_evaluated(refusal, tiny_artifact, content, flags, cause):
    Path("text").write_text(content, encoding="utf-8")
    assert cause in refusal("eval", tiny_artifact, "--text", "text", *flags)
