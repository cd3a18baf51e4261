"""Compiled encoders against PyTorch and ONNX Runtime. docs/performance.md has the method."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import click
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic

import qcompile
from contenders import markdown_table

ROUNDS, SECONDS = 5, 1.5
ENCODER, CLASSIFIER = "sentence-transformers/all-MiniLM-L6-v2", "google/vit-base-patch16-224"


def sentences(batch: int, length: int) -> dict[str, torch.Tensor]:
    return {
        "input_ids": torch.randint(1000, 20000, (batch, length)),
        "attention_mask": torch.ones(batch, length).long(),
    }


def engines(
    model: torch.nn.Module, example: dict, dynamic: dict | None, work: Path, threads: int
) -> dict[str, Callable]:
    name, options = type(model).__name__, onnxruntime.SessionOptions()
    artifact = qcompile.compile_module(model, example, "int8", dynamic_shapes=dynamic, output=work / name).path
    plain, quantized = work / f"{name}.onnx", work / f"{name}-int8.onnx"
    if not quantized.exists():
        program = torch.onnx.export(model, kwargs=example, dynamic_shapes=dynamic, verbose=False)
        program.save(plain)
        quantize_dynamic(plain, quantized, ["MatMul"], weight_type=QuantType.QInt8, per_channel=True)
    options.intra_op_num_threads = threads

    def run(session: onnxruntime.InferenceSession, **inputs: torch.Tensor) -> list:
        return session.run(None, {key: each.numpy() for key, each in inputs.items()})

    return {
        "qcompile int8": qcompile.load(artifact, threads),
        "PyTorch fp32": model,
        "ONNX Runtime fp32": partial(run, onnxruntime.InferenceSession(plain, options)),
        "ONNX Runtime int8": partial(run, onnxruntime.InferenceSession(quantized, options)),
    }


def seconds_per_call(engine: Callable, inputs: dict) -> float:
    time.sleep(0.3)  # The last engine's threads may still spin.
    engine(**inputs)
    times = [time.perf_counter()]
    while times[-1] - times[0] < SECONDS:
        engine(**inputs)
        times.append(time.perf_counter())
    return (times[-1] - times[0]) / (len(times) - 1)


def compare(contenders: dict[str, Callable], inputs: dict) -> list[str]:
    times = {name: [] for name in contenders}
    for round in range(ROUNDS):
        for name in list(contenders)[:: -1 if round % 2 else 1]:
            times[name].append(seconds_per_call(contenders[name], inputs))
    ours, *others = times.values()
    leads = ([theirs / own for theirs, own in zip(each, ours, strict=True)] for each in others)
    return [
        f"{1000 * median(ours):.1f}",
        *(f"**{median(each):.2f}x** ({min(each):.2f} to {max(each):.2f})" for each in leads),
    ]


@click.command(help=__doc__)
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
@torch.no_grad()
def main(work: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    example, image = sentences(2, 9), {"pixel_values": torch.randn(1, 3, 224, 224)}
    encoder = engines(
        transformers.AutoModel.from_pretrained(ENCODER), example, dict.fromkeys(example, sizes), work, threads
    )
    classifier = engines(
        transformers.AutoModelForImageClassification.from_pretrained(CLASSIFIER), image, None, work, threads
    )
    rows = [["case", "our ms", *(f"lead over {name}" for name in list(encoder)[1:])]]
    for batch, length in ((1, 16), (1, 128), (16, 64)):
        rows.append([f"MiniLM, {batch} x {length} tokens", *compare(encoder, sentences(batch, length))])
    rows.append(["ViT, one image", *compare(classifier, image)])
    click.echo(markdown_table(rows))


if __name__ == "__main__":
    main()
