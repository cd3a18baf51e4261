"""Has each format's own package quantize one tiny Llama, and records that package's dequantized weights.

    python tests/imported/make.py NAME...

Run it in an environment that has the package behind NAME. They disagree about versions, so give each its own.
README.md lists them.
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

VOCABULARY, GROUP = 64, 32


def save_source(folder):
    """The first three rows of each matrix need the zero points 0, 15 and 8."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=128, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for tensor in (each.data for each in model.parameters()):
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, 1.2 / tensor.shape[1] ** 0.5)
            tensor[0], tensor[1] = tensor[0].abs(), -tensor[1].abs()
            tensor[2] = torch.linspace(-0.24, 0.21, 16).repeat(tensor.shape[1] // 16)
    model.half().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(at): at for at in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(folder)


def samples():
    return torch.randint(3, VOCABULARY, (16, 64), generator=torch.Generator().manual_seed(1))


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def auto_round(source, target, format, **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    options = {"bits": 4, "group_size": GROUP, "sym": False} | options
    AutoRound(str(source), iters=0, disable_opt_rtn=True, **options).quantize_and_save(str(target), format=format)
    (saved,) = target.rglob("model.safetensors")
    tensors, weights = load_file(saved), {}
    for name, linear in projections(load(source)).items():
        own = {key: tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales")}
        if format == "auto_awq":
            weights[name] = dequantize_gemm(*own.values(), 4, GROUP).T
        else:
            layer = QuantLinear(options["bits"], options["group_size"], linear.in_features, linear.out_features, False)
            layer.load_state_dict(own, strict=False)
            weights[name] = layer(torch.eye(linear.in_features)).T
    return weights


def gptq_model(source, target, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    options = {"bits": 4, "group_size": GROUP, "sym": False, "act_group_aware": False, "desc_act": False} | options
    model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **options))
    model.quantize([{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in samples()])
    model.save(str(target))
    loaded = GPTQModel.load(str(target), backend=BACKEND.GPTQ_TORCH, device="cpu", dtype=torch.float16).model
    return {name: layer.dequantize_weight().T for name, layer in projections(loaded).items()}


def llm_compressor(source, target, weights, activations=None):
    import datasets
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    model, data = load(source), datasets.Dataset.from_dict({"input_ids": samples().tolist()})
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe, dataset=data, num_calibration_samples=len(data), max_seq_length=64)
    model.save_pretrained(target, save_compressed=True)
    loaded = load(target, quantization_config=transformers.CompressedTensorsConfig(run_compressed=False))
    return {name: layer.weight for name, layer in projections(loaded).items()}


def quark(source, target, per_channel):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config import config

    inputs = config.Int8PerTensorSpec(observer_method="min_max", symmetric=True, is_dynamic=False)
    weights = config.Int8PerTensorSpec(observer_method="min_max", symmetric=False, is_dynamic=False)
    weights = config.Int8PerChannelSpec(symmetric=True, ch_axis=0, is_dynamic=False) if per_channel else weights
    layer = config.QLayerConfig(input_tensors=inputs.to_quantization_spec(), weight=weights.to_quantization_spec())
    quantizer = ModelQuantizer(config.QConfig(global_quant_config=layer, exclude=["lm_head"]))
    model = quantizer.freeze(quantizer.quantize_model(load(source), torch.utils.data.DataLoader(samples())))
    dequantized = {name: layer.get_quant_weight(layer.weight).clone() for name, layer in projections(model).items()}
    export_safetensors(model, str(target))
    return dequantized


def bits_and_bytes(source, target, **options):
    from bitsandbytes import functional

    config = transformers.BitsAndBytesConfig(**options)
    load(source, quantization_config=config, device_map="cpu").save_pretrained(target)
    weights = {name: layer.weight for name, layer in projections(load(target, device_map="cpu")).items()}
    if config.load_in_8bit:
        return {name: functional.int8_vectorwise_dequant(each.data, each.SCB) for name, each in weights.items()}
    for name, each in weights.items():
        # As one row: its AVX-512 code takes the wrong scales where a block runs over the end of a row.
        shape, each.quant_state.shape = each.quant_state.shape, (1, each.quant_state.shape.numel())
        weights[name] = functional.dequantize_4bit(each.data, each.quant_state).reshape(shape)
    return weights


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
INT8, FP8 = ({"num_bits": 8, "type": type} for type in ("int", "float"))
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
WRITERS = {
    "gptq-autoround": partial(auto_round, format="auto_gptq", sym=True),
    "awq": partial(auto_round, format="auto_awq"),
    "gptq-v1": partial(gptq_model, format="gptq"),
    "gptq-v2": partial(gptq_model, format="gptq_v2"),
    "gptq-act-order": partial(gptq_model, format="gptq", desc_act=True),
    "gptq-8bit-rows": partial(gptq_model, format="gptq", bits=8, group_size=-1),
    "ct-w4a16": partial(llm_compressor, weights=INT4),
    "ct-w4a16-asymmetric": partial(llm_compressor, weights=INT4 | {"symmetric": False}),
    "ct-w8a8": partial(
        llm_compressor,
        weights=INT8 | {"strategy": "channel"},
        activations=INT8 | {"strategy": "token", "dynamic": True},
    ),
    "ct-fp8": partial(llm_compressor, weights=FP8 | {"strategy": "tensor"}, activations=FP8 | {"strategy": "tensor"}),
    "ct-fp8-blocks": partial(llm_compressor, weights=FP8 | {"strategy": "block", "block_structure": [GROUP, GROUP]}),
    "quark-rows": partial(quark, per_channel=True),
    "quark-asymmetric": partial(quark, per_channel=False),
    "bnb-int8": partial(bits_and_bytes, load_in_8bit=True),
    "bnb-nf4": partial(bits_and_bytes, **NF4),
    "bnb-nf4-nested": partial(bits_and_bytes, **NF4, bnb_4bit_use_double_quant=True),
}


def make(name):
    folder = Path(__file__).with_name(name)
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        source, target = Path(work, "source"), Path(work, "target")
        save_source(source)
        weights = WRITERS[name](source, target)
        folder.mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            (saved,) = target.rglob(file)
            shutil.copyfile(saved, folder / file)
    arrays = {f"{layer}.weight": weight.detach().half().numpy() for layer, weight in weights.items()}
    np.savez_compressed(folder / "dequantized.npz", **arrays)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(name)
