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

ROUNDS = 21
_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
SHAPES = {
    "llama": (2048, 8192, 16, 32, 8, 64, 128256),  # Llama 3.2 1B
    "qwen3": (2048, 6144, 16, 16, 8, 128, 151936),  # Qwen3 1.7B, with 16 of its 28 layers
    "gemma3_text": (1152, 6912, 26, 4, 1, 256, 262144),  # Gemma 3 1B
}


def artifact_of(family: str, work: Path) -> Path:
    if not (folder := work / f"{family}-1b-int4").exists():
        settings = dict(zip(_KEYS.split(), SHAPES[family], strict=True)) | {"tie_word_embeddings": True}
        config = transformers.AutoConfig.for_model(
            family, **settings, **{"sliding_window": 512} if "gemma" in family else {}
        )
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.to_empty(device="cpu").tie_weights()
        noise = (torch.randn(1_000_003) * 0.02).bfloat16()
        for name, tensor in model.named_parameters():
            for part in tensor.data.view(-1).split(len(noise)):
                part.copy_(noise[: len(part)] + ("norm" in name))
        qcompile.compile(model, output=folder)
    return folder


def bench(artifact: Path, threads: int) -> dict:
    command = [sys.executable, "-m", "qcompile", "bench", artifact, f"--threads={threads}", "--prompt-tokens=64"]
    return json.loads(subprocess.check_output([*command, "--new-tokens=48", "--runs=1", "--json"]))


@click.command(help=__doc__)
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
def main(work: Path, threads: int) -> None:
    artifacts = {family: artifact_of(family, work) for family in SHAPES}
    reports = {family: [] for family in SHAPES}
    for round in range(ROUNDS):
        for family in list(SHAPES)[:: -1 if round % 2 else 1]:
            reports[family].append(bench(artifacts[family], threads))
    rows = [["family", "decode tokens/s", "GB/s", "of Llama's GB/s"]]
    for family, own in reports.items():
        shares = [a["decode_gb_per_s"] / b["decode_gb_per_s"] for a, b in zip(own, reports["llama"], strict=True)]
        rates = (f"{median(each[key] for each in own):.1f}" for key in ("decode_tokens_per_s", "decode_gb_per_s"))
        rows.append([family, *rates, f"**{median(shares):.0%}** ({min(shares):.0%} to {max(shares):.0%})"])
    click.echo(markdown_table(rows))


if __name__ == "__main__":
    main()
