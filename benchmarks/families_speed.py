"""Decode's GB/s for a random Qwen3 and Gemma 3 of about 1B, against a Llama's. docs/performance.md has the method."""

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

ROUNDS = 21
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
    command = [sys.executable, "-m", "qcompile", "bench", artifact, f"--threads={threads}", "--prompt-tokens=64"]
    return json.loads(subprocess.check_output([*command, "--new-tokens=48", "--runs=1", "--json"]))


@click.command(help=__doc__)
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
def main(work: Path, threads: int) -> None:
    artifacts = {family: artifact_of(family, work) for family in SHAPES}
    reports = {family: [] for family in SHAPES}
    for round_index in range(ROUNDS):
        for family in in_turn(SHAPES, round_index):
            reports[family].append(bench(artifacts[family], threads))

    llama_gb_per_s = [report["decode_gb_per_s"] for report in reports["llama"]]
    rows = [["family", "decode tokens/s", "GB/s", "of Llama's GB/s"]]
    for family in SHAPES:
        tokens_per_s = [report["decode_tokens_per_s"] for report in reports[family]]
        gb_per_s = [report["decode_gb_per_s"] for report in reports[family]]
        shares = ratios(gb_per_s, llama_gb_per_s)
        share_cell = f"**{median(shares):.0%}** ({min(shares):.0%} to {max(shares):.0%})"
        rows.append([family, f"{median(tokens_per_s):.1f}", f"{median(gb_per_s):.1f}", share_cell])
    click.echo(markdown_table(rows))


if __name__ == "__main__":
    main()
