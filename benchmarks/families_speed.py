"""Decode's GB/s and prefill's multiply-adds for random models of about 1B, against a Llama's. See performance.md."""

import json
import sys
from pathlib import Path
from statistics import median

import click
import torch
import transformers

from contenders import NEW_TOKENS, PROMPT_TOKENS, LlamaCpp, Qcompile, Setup, markdown_table, run
from paired_rounds import in_turn, ratios
from qcompile.files import JsonObject
from qcompile.runtime.artifact.manifest import read_manifest

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    # Qwen3.5 0.8B: three layers of the gated delta rule to one of attention
    "qwen3_5_text": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "vocab_size": 248320,
    },
    # LFM2 1.2B: ten layers of short convolutions, and six of attention
    "lfm2": {
        "hidden_size": 2048,
        "intermediate_size": 12288,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "vocab_size": 65536,
    },
    # Granite 4.0 H 1B: nine layers of Mamba 2 to one of attention
    "granitemoehybrid": {
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "shared_intermediate_size": 4096,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "num_hidden_layers": 40,
        "layer_types": ["attention" if index % 10 == 5 else "mamba" for index in range(40)],
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "position_embedding_type": "nope",
        "mamba_n_heads": 48,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "attention_multiplier": 0.0078125,
        "embedding_multiplier": 12,
        "residual_multiplier": 0.22,
        "logits_scaling": 6,
        "vocab_size": 100352,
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
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12,
        "residual_multiplier": 0.22,
        "logits_scaling": 6,
        "vocab_size": 49155,
    },
}
CONVERTER_FLAGS = {"qwen3_5_text": ("--no-mtp",)}
"""transformers' model has no head for multi-token prediction, which llama.cpp's converter expects."""


def write_checkpoint(family: str, folder: Path) -> None:
    """Save a model of the family's shape with random weights. llama.cpp converts none without some tokenizer."""
    config = transformers.AutoConfig.for_model(family, **SHAPES[family], tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = (torch.randn(1_000_003) * 0.02).bfloat16()
    for name, tensor in model.named_parameters():
        mean = 1 if "norm" in name else 0
        for part in tensor.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + mean)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    model.save_pretrained(folder)


def setup_of(family: str, work: Path, threads: int, llama_cpp: Path | None) -> Setup:
    folder = work.resolve() / f"{family}-1b"
    if not (folder / "model.safetensors").exists():
        write_checkpoint(family, folder)
    return Setup(model=str(folder), work=work, threads=threads, llama_cpp=llama_cpp)


def bench(artifact: Path, threads: int) -> JsonObject:
    sizes = [f"--prompt-tokens={PROMPT_TOKENS}", f"--new-tokens={NEW_TOKENS}", f"--threads={threads}"]
    return json.loads(run(sys.executable, "-m", "qcompile", "bench", artifact, *sizes, "--runs=1", "--json"))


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
@click.option("--llama-cpp", type=click.Path(exists=True, path_type=Path), help="Its source, built in build/.")
def main(families: tuple[str, ...], work: Path, threads: int, rounds: int, llama_cpp: Path | None) -> None:
    setups = {family: setup_of(family, work, threads, llama_cpp) for family in ("llama", *(families or SHAPES))}
    artifacts = {family: Qcompile(setup).artifact for family, setup in setups.items()}
    peers = {
        family: LlamaCpp(setup, converter_flags=CONVERTER_FLAGS.get(family, ()))
        for family, setup in setups.items()
        if llama_cpp and family != "llama"
    }
    for peer in peers.values():
        peer.size()  # This converts it, which must not happen between two timings.
    reports = {family: [] for family in artifacts}
    peer_speeds = {family: [] for family in peers}
    for round_index in range(rounds):
        for family in in_turn(artifacts, round_index):
            reports[family].append(bench(artifacts[family], threads))
            if family in peers:
                peer_speeds[family].append(peers[family].speeds(depth=0))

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

    rows = [["family", "MB, and llama.cpp's Q4_0", "decode against llama.cpp", "prefill against llama.cpp"]]
    for family, peer in peers.items():
        row = [family, f"{Qcompile(setups[family]).size() / 1e6:.0f}, {peer.size() / 1e6:.0f}"]
        for phase in ("decode", "prefill"):
            lead = ratios(figures(family, f"{phase}_tokens_per_s"), [each[phase] for each in peer_speeds[family]])
            row.append(f"**{median(lead):.2f}x** ({min(lead):.2f} to {max(lead):.2f})")
        rows.append(row)
    if peers:
        click.echo(f"\n{markdown_table(rows)}")


if __name__ == "__main__":
    main()
