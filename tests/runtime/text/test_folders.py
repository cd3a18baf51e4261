"""What is read from a checkpoint's folder, against transformers. Nothing here is compiled."""

import json
import shutil
from base64 import b64encode
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import processors

from qcompile import InputError, ModelError
from qcompile.compiler.frontends.language.config import load_config
from qcompile.compiler.frontends.language.tensors import find_parameters, meta_model
from qcompile.compiler.frontends.language.text_assets import save_text_assets
from qcompile.compiler.options.recipe_options import read_chat_template
from qcompile.compiler.sources.adapter import find_adapter
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.model_source import HubModel, LocalModel
from qcompile.compiler.sources.prequantized.config_files import read_settings
from qcompile.compiler.sources.prequantized.schemes import read_scheme
from qcompile.runtime.engine.job_maker import JobMaker
from tiny import edit_json, random_llama
from vocabularies import byte_level

IMPORTED = Path(__file__).parents[2] / "imported"
PLAIN = "{% for message in messages %}{{ message.content }}{{ message.reasoning_content }}{{ eos_token }}{% endfor %}"
TEMPLATES = {"default": PLAIN, "tool_use": "{{ tools | tojson }}" + PLAIN}
OTHER = "Q: {{ messages[0].content }}"
CHAT = [{"role": "user", "content": "<think>Hi"}, {"role": "assistant", "content": "Yes", "reasoning": "Well"}]
TOOLS = [{"type": "function", "function": {"name": "time"}}]


def save_tokenizer(folder, templates=TEMPLATES, added=(), **options):
    """It puts tokens round plain text, and its templates do not."""
    backend = byte_level()
    around = [(text, backend.token_to_id(text)) for text in ("[TOOL]", "</s>")]
    backend.post_processor = processors.TemplateProcessing("[TOOL] $A </s>", special_tokens=around)
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, eos_token="</s>", chat_template=templates)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder, **options)


@pytest.fixture
def folder(tmp_path):
    random_llama(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def text_side(folder, chat_template=None, adapter=None):
    """What the runtime makes of the files that a compile would save, and the manifest's `text`."""
    output = folder.with_name("output")
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    text = save_text_assets(folder, load_config(folder), chat_template, output, adapter and find_adapter(adapter))
    files = [str(path.relative_to(output)) for path in output.rglob("*")]
    manifest = SimpleNamespace(model=SimpleNamespace(vocabulary=512), text=text, files=files)
    return JobMaker(output, manifest, 512), text


def assert_chats_like(maker, folder, tools=None, **options):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(CHAT, tools, add_generation_prompt=True, **options).input_ids
    assert maker.encoder.encode_rendered(maker.encoder.template.render(CHAT, tools)).tokens == expected
    assert maker.encoder.encode("Hi", True, None).tokens == theirs("Hi").input_ids


@pytest.mark.parametrize("in_own_files", [True, False])
def test_a_chat_has_transformers_tokens_with_and_without_tools(folder, in_own_files):
    save_tokenizer(folder, save_jinja_files=in_own_files)
    maker, _ = text_side(folder)
    assert_chats_like(maker, folder)
    assert_chats_like(maker, folder, TOOLS)


def test_a_jinja_file_comes_before_the_tokenizers_template_and_that_before_the_processors(folder):
    save_tokenizer(folder, None)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": OTHER}))
    assert_chats_like(text_side(folder)[0], folder, chat_template=OTHER)
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(chat_template=PLAIN))
    assert_chats_like(text_side(folder)[0], folder)
    (folder / "chat_template.jinja").write_text("Last: " + PLAIN)
    assert_chats_like(text_side(folder)[0], folder)


@pytest.mark.parametrize(
    "content",
    [{"chat_template": OTHER}, {"chat_template": [{"name": "default", "template": OTHER}]}, OTHER],
    ids=["tokenizer_config", "named", "a quoted string"],
)
def test_a_template_given_as_json(folder, tmp_path, content):
    save_tokenizer(folder)
    (tmp_path / "GIVEN.JSON").write_bytes(("\ufeff\n" + json.dumps(content, indent=1)).replace("\n", "\r\n").encode())
    maker, _ = text_side(folder, read_chat_template(tmp_path / "GIVEN.JSON"))
    assert_chats_like(maker, folder, TOOLS, chat_template=OTHER)


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"eos_token": "</s>"}', "JSON without"), ('{"chat_template": "{{', "not valid JSON"), ("chatml", "never uses")],
)
def test_a_file_that_holds_no_template(tmp_path, content, cause):
    (tmp_path / "given").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_chat_template(tmp_path / "given")


def test_stop_tokens_when_the_files_disagree(folder):
    save_tokenizer(folder)
    edit_json(folder / "config.json", lambda config: config.update(eos_token_id=2, repetition_penalty=1.5))
    (folder / "generation_config.json").write_text('{"eos_token_id": [8, 9], "stop_strings": "ab"}')
    maker, text = text_side(folder)
    assert (text.eos_ids, text.sampling) == ([8, 9, 256], {})
    job = maker.generation("Hi", {})
    for piece in "xab":
        job.receive_token(maker.encoder.tokenizer.token_to_id(piece))
    assert job.done and job.result().text == "x"

    (folder / "generation_config.json").unlink()
    _, text = text_side(folder)
    assert (text.eos_ids, text.sampling) == ([2, 256], {"repetition_penalty": 1.5})


def test_an_adapters_tokenizer_and_template_come_first(folder, tmp_path):
    save_tokenizer(folder)
    adapter = tmp_path / "adapter"
    peft.get_peft_model(random_llama(num_hidden_layers=1), peft.LoraConfig()).save_pretrained(adapter)
    assert_chats_like(text_side(folder, adapter=adapter)[0], folder)
    digest = find_adapter(adapter).digest

    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": OTHER, "eos_token": "<|pause|>"}))
    maker, text = text_side(folder, adapter=adapter)
    assert_chats_like(maker, folder, chat_template=OTHER)
    assert 257 in text.eos_ids and find_adapter(adapter).digest != digest

    save_tokenizer(adapter, "Own: " + PLAIN, added=["Hi"])
    assert_chats_like(text_side(folder, adapter=adapter)[0], adapter)


@pytest.mark.parametrize("model_type", ["mistral", "ministral3"])
def test_a_tokenizer_that_is_only_tekken_json(tmp_path, model_type):
    folder = tmp_path / "model"
    transformers.CONFIG_MAPPING[model_type]().save_pretrained(folder)
    pieces = [*(bytes([byte]) for byte in range(256)), b"Hi"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_vocab_size": 260, "default_num_special_tokens": 3},
        "vocab": [{"rank": rank, "token_bytes": b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    assert text_side(folder)[0].encoder.encode("<s>Hi !", True, None).tokens == [1, 259, 3 + ord(" "), 3 + ord("!")]


def weights_in(folder):
    checkpoint = Checkpoint(LocalModel(folder).fetch_shards(folder))
    found = find_parameters(meta_model(load_config(folder)), checkpoint, None)
    return {name: parameter.read() for name, parameter in found.items()}


def resave(folder, change):
    """Returns the tensors as they were."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")
    return tensors


def renamed(old, new):
    return lambda tensors: {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "_orig_mod."),
        ("", "module._orig_mod."),
        ("", "pretrained_model."),
        ("layers.0.", "layers.0._fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
)
def test_names_as_training_wrappers_leave_them(folder, old, new):
    expected = resave(folder, renamed(old, new))
    torch.testing.assert_close(weights_in(folder), expected, rtol=0, atol=0)


def test_a_training_state_with_a_value_head(folder, caplog):
    expected = resave(folder, dict)
    (folder / "model.safetensors").unlink()
    state = expected | {"v_head.summary.weight": torch.ones(1, 128)}
    torch.save({"state_dict": state, "step": 7}, folder / "pytorch_model.bin")
    torch.testing.assert_close(weights_in(folder), expected, rtol=0, atol=0)
    assert "v_head.summary.weight" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (renamed("q_proj.", "q_proj.base_layer."), "unmerged PEFT"),
        (lambda tensors: tensors | {"lm_head.lora_A.default.weight": torch.ones(4, 128)}, "unmerged PEFT"),
        (lambda tensors: {name: torch.empty(0) for name in tensors}, "ZeRO-3"),
        (lambda tensors: {"model.layers.0._flat_param": torch.ones(9)}, "flat parameters"),
        (renamed("q_proj.weight", "q_proj.weight_orig"), "but it has model.layers.0.self_attn.q_proj.weight_orig"),
    ],
)
def test_a_training_state_that_is_no_whole_model(folder, change, cause):
    resave(folder, change)
    with pytest.raises(ModelError, match=cause):
        weights_in(folder)


@pytest.mark.parametrize("shard_size", ["1GB", "300KB"])
def test_a_stale_index_here_and_on_the_hub(tmp_path, monkeypatch, shard_size):
    model, remote, snapshot = random_llama(num_hidden_layers=1), tmp_path / "remote", tmp_path / "snapshot"
    model.save_pretrained(remote, max_shard_size=shard_size)
    stale = {"weight_map": dict.fromkeys(model.state_dict(), "model-00001-of-00077.safetensors")}
    (remote / "model.safetensors.index.json").write_text(json.dumps(stale))
    torch.testing.assert_close(weights_in(remote), dict(model.state_dict()), rtol=0, atol=0)

    def download(repository, revision, allow_patterns):
        snapshot.mkdir(exist_ok=True)
        for path in [path for pattern in allow_patterns for path in remote.glob(pattern)]:
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    source = HubModel("someone/model", None)
    shards = source.fetch_shards(source.fetch())
    assert [shard.name for shard in shards] == sorted(path.name for path in remote.glob("*.safetensors"))
    shards[0].unlink()
    with pytest.raises(ModelError, match="shard"):
        weights_in(snapshot)


def test_gptq_settings_in_a_file_of_their_own(folder, tmp_path):
    gptq = shutil.copytree(IMPORTED / "gptq-v1", tmp_path / "gptq")
    settings = read_settings(gptq)
    own = {key: settings["quantization_config"][key] for key in ("bits", "group_size", "desc_act", "sym")}
    edit_json(gptq / "config.json", lambda config: config.pop("quantization_config"))
    for each in (gptq, folder):
        (each / "quantize_config.json").write_text(json.dumps(own))
    weights = (gptq / "model.safetensors").rename(gptq / "gptq_model-4bit-32g.safetensors")
    assert read_scheme(read_settings(gptq)) == read_scheme(settings)
    assert LocalModel(gptq).fetch_shards(gptq) == [weights]
    assert read_scheme(read_settings(folder)) is None


def test_a_dense_sparsity_config_changes_nothing():
    settings, dense = read_settings(IMPORTED / "ct-w8a8"), {"sparsity_config": {"format": "dense"}}
    assert read_scheme({"quantization_config": settings["quantization_config"] | dense}) == read_scheme(settings)
    assert read_scheme({"quantization_config": {"quant_method": "compressed-tensors"} | dense}) is None


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("whisper", {}, "transcribes speech"),
        ("whisper", {"is_encoder_decoder": False}, "transcribes speech"),
        ("bart", {}, "has an encoder and a decoder"),
        ("bert", {}, "is an encoder"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ],
)
def test_what_generates_no_text_is_refused_before_its_weights_are_read(refusal, tmp_path, model_type, settings, cause):
    transformers.CONFIG_MAPPING[model_type](**settings).save_pretrained(tmp_path / "model")
    message = refusal(tmp_path / "model")
    assert cause in message and "compile_module" in message
