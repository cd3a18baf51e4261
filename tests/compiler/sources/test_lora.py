"""Adapters that PEFT wrote, and models in memory."""

import copy
import json

import peft
import pytest
import torch
import transformers

import qcompile
from qcompile.compiler.frontends.language.float_model import FloatModel
from qcompile.compiler.frontends.language.tensors import find_parameters
from qcompile.compiler.sources.adapter import find_adapter
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.lora import config_for, merged
from tiny import edit_json, expected_logits, load_transformers, random_llama, random_tokens, worst_error

TOKENS = random_tokens(30)


def save_adapter(base, folder, **settings):
    """Returns PEFT's logits with it."""
    torch.manual_seed(1)
    tuned = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)).eval()
    for tensor in tuned.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor) * tensor.requires_grad
    tuned.save_pretrained(folder)
    return expected_logits(tuned if base.config.tie_word_embeddings else tuned.merge_and_unload(), TOKENS)


@pytest.mark.exhaustive
def test_the_command_matches_pefts_merged_model(cli, tiny_model, text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = save_adapter(load_transformers(tiny_model), "adapter", target_modules="all-linear")
    command = tiny_model, "--precision", "fp32", "--lora", "adapter", "-o", "out"
    cli(*command)
    assert (
        worst_error(qcompile.load("out").logits(TOKENS), expected)
        < 1e-4
        < 0.3
        < worst_error(expected_logits(tiny_model, TOKENS), expected)
    )
    assert json.loads(cli("eval", "out", "--text", text_file, "--windows", 1, "--json").stdout)["kl_divergence"] < 1e-5
    assert "up to date" in cli(*command).stderr
    edit_json(tmp_path / "adapter/adapter_config.json", lambda config: config.update(lora_alpha=1))
    assert "lora changed" in cli(*command).stderr


@pytest.mark.parametrize(
    ("is_tied", "settings"),
    [
        (
            False,
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 30}},
        ),
        (False, {"use_dora": True, "target_modules": ["o_proj", "down_proj", "embed_tokens"]}),
        (False, {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head", "norm"], "bias": "all"}),
        (True, {"target_modules": ["embed_tokens", "q_proj"]}),
    ],
    ids=["patterns", "dora", "whole tensors", "tied"],
)
def test_each_kind_of_lora(tmp_path, is_tied, settings):
    base = random_llama(attention_bias=True, tie_word_embeddings=is_tied)
    expected = save_adapter(base, tmp_path, **settings)
    sources = merged(find_parameters(base, Checkpoint([], base.state_dict()), None), find_adapter(tmp_path), base)
    found = FloatModel(base.config, sources).logits(torch.tensor([TOKENS]), len(TOKENS))
    assert worst_error(found[0].numpy(), expected) < 1e-4
    assert len({each.name for each in sources.values()}) == len(sources)


@pytest.mark.parametrize(
    ("is_tied", "rows", "settings"),
    [
        (False, 515, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, 509, {"target_modules": ["embed_tokens", "lm_head"]}),
        (False, 515, {"trainable_token_indices": {"embed_tokens": [9, 514]}}),
        (True, 515, {}),
        (True, 515, {"target_modules": ["embed_tokens"]}),
        (True, 515, {"modules_to_save": ["lm_head"]}),
        (True, 515, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, 515, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, 515, {"trainable_token_indices": [9, 514]}),
    ],
)
def test_an_adapter_with_another_number_of_tokens(tmp_path, is_tied, rows, settings):
    base = random_llama(tie_word_embeddings=is_tied, num_hidden_layers=1)
    tuned, tokens = with_tokens(base, rows, tmp_path, **settings), [9, 20, rows - 1, 30]
    sources = merged(find_parameters(base, Checkpoint([], base.state_dict()), None), find_adapter(tmp_path), base)
    found = FloatModel(config_for(base.config, sources, base), sources).logits(torch.tensor([tokens]), len(tokens))
    assert worst_error(found[0].numpy(), expected_logits(tuned, tokens)) < 1e-4
    for each in sources.values():  # Tensors of one name are stored once.
        assert torch.equal(each.read(), sources[each.name].read())


def with_tokens(base, rows, folder, **settings):
    """Saves an adapter that was trained after a resize, and returns PEFT's model."""
    resized = copy.deepcopy(base)
    resized.resize_token_embeddings(rows, mean_resizing=False)
    tuned = peft.get_peft_model(resized, peft.LoraConfig(**settings)).eval()
    for tensor in tuned.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor) * tensor.requires_grad
    tuned.save_pretrained(folder, save_embedding_layers=True)
    return tuned


@pytest.mark.exhaustive
def test_an_adapter_with_added_tokens_in_the_models_own_folder(cli, model_copy, text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_copy)
    tokenizer.add_tokens(["<city>"])
    tokenizer.save_pretrained(model_copy)
    tuned = with_tokens(load_transformers(model_copy), len(tokenizer), model_copy)
    cli(model_copy, "--precision", "fp32", "-o", "out")
    model, tokens = qcompile.load("out"), tokenizer.encode("The <city>")
    assert worst_error(model.logits(tokens), expected_logits(tuned, tokens)) < 1e-4
    assert model.generate("The <city>", 1, raw=True).prompt_tokens == len(tokens)
    assert json.loads(cli("eval", "out", "--text", text_file, "--windows", 1, "--json").stdout)["kl_divergence"] < 1e-5


@pytest.mark.parametrize(
    ("sizes", "changes", "cause"),
    [
        ({"hidden_size": 64}, {}, "do not fit its shape"),
        ({"num_hidden_layers": 3}, {}, "layers.2.self_attn.q_proj.lora_A.weight belongs to no matrix"),
        ({}, {"peft_type": "IA3"}, "of type IA3"),
        ({}, {"init_lora_weights": "pissa"}, "changes the base model too"),
        ({}, {"layer_replication": [[0, 2], [1, 2]]}, "uses layer_replication"),
    ],
)
def test_an_adapter_that_does_not_fit(refusal, tiny_model, tmp_path, sizes, changes, cause):
    save_adapter(random_llama(**sizes), "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", lambda config: config.update(changes))
    assert cause in refusal(tiny_model, "--lora", "adapter")


@pytest.mark.exhaustive
def test_a_model_in_memory_is_cached_by_its_weights(tiny_model, tmp_path):
    model, options = load_transformers(tiny_model), {"precision": "fp32", "output": tmp_path / "out"}
    before = (qcompile.compile(model, **options) / "model.vmfb").stat().st_ino
    assert (qcompile.compile(model, **options) / "model.vmfb").stat().st_ino == before
    model.model.layers[1].mlp.up_proj.weight.data *= 3
    compiled = qcompile.load(qcompile.compile(model, **options))
    assert worst_error(compiled.logits(TOKENS), expected_logits(model, TOKENS)) < 1e-4
    prompt = transformers.AutoTokenizer.from_pretrained(tiny_model)("The name").input_ids
    assert compiled.generate("The name", 4, raw=True).tokens == compiled.generate(prompt, 4).tokens
    with pytest.raises(qcompile.InputError, match=r"not LlamaModel\. Use compile_module"):
        qcompile.compile(model.model)
