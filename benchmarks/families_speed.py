"""Decode's GB/s and prefill's multiply-adds for random models of about 1B, against a Llama's. See performance.md."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

import click
import torch
import transformers

import qcompile
from contenders import markdown_table
from paired_rounds import in_turn, ratios
from qcompile.files import JsonObject
from qcompile.runtime.artifact.manifest import read_manifest

SHAPES = {
    # Llama 3.2 1B
    "llama": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "vocab_size": 128256,
    },
    # Qwen3 1.7B, with 16 of its 28 layers
    "qwen3": {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    # Gemma 3 1B
    "gemma3_text": {
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "vocab_size": 262144,
        "sliding_window": 512,
    },
    # Granite 3.1 1B-A400M, a mixture of experts
    "granitemoe": {
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "vocab_size": 49155,
    },
}


def artifact_of(family: str, work: Path) -> Path:
    """Compile a model of the family's shape with random weights, unless `work` has it already."""
    folder = work / f"{family}-1b-int4"
    if folder.exists():
        return folder
    config = transformers.AutoConfig.for_model(family, **SHAPES[family], tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = (torch.randn(1_000_003) * 0.02).bfloat16()
    for name, tensor in model.named_parameters():
        mean = 1 if "norm" in name else 0
        for part in tensor.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + mean)
    qcompile.compile(model, output=folder)
    return folder


def bench(artifact: Path, threads: int) -> JsonObject:
    command = [sys.executable, "-m", "qcompile", "bench", artifact, f"--threads={threads}", "--prompt-tokens=256"]
    return json.loads(subprocess.check_output([*command, "--new-tokens=48", "--runs=1", "--json"]))


def multiply_adds(artifact: Path) -> int:
    """Count those of one token in the blocks' matrices. A prompt needs the head only once."""
    manifest = read_manifest(artifact)
    in_blocks = [layer for layer in manifest.model.layers if ".layers." in layer.name]
    used_experts = manifest.model.experts_per_token
    return sum(layer.outputs * layer.inputs * (used_experts if layer.experts else 1) for layer in in_blocks)


def share_cell(rates: list[float], llama_rates: list[float]) -> str:
    shares = ratios(rates, llama_rates)
    return f"**{median(shares):.0%}** ({min(shares):.0%} to {max(shares):.0%})"


@click.command(help=__doc__)
@click.argument("families", nargs=-1, type=click.Choice(list(SHAPES)))
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
@click.option("--rounds", default=21, show_default=True, type=click.IntRange(1))
def main(families: tuple[str, ...], work: Path, threads: int, rounds: int) -> None:
    artifacts = {family: artifact_of(family, work) for family in ("llama", *(families or SHAPES))}
    reports = {family: [] for family in artifacts}
    for round_index in range(rounds):
        for family in in_turn(artifacts, round_index):
            reports[family].append(bench(artifacts[family], threads))

    def figures(family: str, key: str, factor: int = 1) -> list[float]:
        return [report[key] * factor for report in reports[family]]

    gb_per_s = {family: figures(family, "decode_gb_per_s") for family in artifacts}
    products_per_s = {
        family: figures(family, "prefill_tokens_per_s", multiply_adds(artifact))
        for family, artifact in artifacts.items()
    }
    rows = [["family", "decode tokens/s", "of Llama's GB/s", "prefill tokens/s", "of Llama's multiply-adds"]]
    for family in artifacts:
        row = [family]
        for key, work_per_s in (("decode_tokens_per_s", gb_per_s), ("prefill_tokens_per_s", products_per_s)):
            row += [f"{median(figures(family, key)):.1f}", share_cell(work_per_s[family], work_per_s["llama"])]
        rows.append(row)
    click.echo(markdown_table(rows))


if __name__ == "__main__":
    main()
