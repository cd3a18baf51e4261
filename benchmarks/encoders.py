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
from paired_rounds import in_turn, ratios, speed_up_cell

ROUNDS = 5
SECONDS = 1.5
"""The least time for which an engine runs in each round."""
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "google/vit-base-patch16-224"

Inputs = dict[str, torch.Tensor]


def sentences(batch: int, length: int) -> Inputs:
    """Return an encoder's inputs for random tokens."""
    return {
        "input_ids": torch.randint(1000, 20000, (batch, length)),
        "attention_mask": torch.ones(batch, length).long(),
    }


def engines(
    model: torch.nn.Module, example: Inputs, dynamic: dict | None, work: Path, threads: int
) -> dict[str, Callable]:
    """Convert the model for each engine, and return a function that runs it there. Ours comes first."""
    name = type(model).__name__
    artifact = qcompile.compile_module(model, example, "int8", dynamic_shapes=dynamic, output=work / name).path
    plain = work / f"{name}.onnx"
    quantized = work / f"{name}-int8.onnx"
    if not quantized.exists():
        program = torch.onnx.export(model, kwargs=example, dynamic_shapes=dynamic, verbose=False)
        program.save(plain)
        quantize_dynamic(plain, quantized, ["MatMul"], weight_type=QuantType.QInt8, per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads

    def run(session: onnxruntime.InferenceSession, **inputs: torch.Tensor) -> list:
        return session.run(None, {key: tensor.numpy() for key, tensor in inputs.items()})

    return {
        "qcompile int8": qcompile.load(artifact, threads),
        "PyTorch fp32": model,
        "ONNX Runtime fp32": partial(run, onnxruntime.InferenceSession(plain, options)),
        "ONNX Runtime int8": partial(run, onnxruntime.InferenceSession(quantized, options)),
    }


def seconds_per_call(engine: Callable, inputs: Inputs) -> float:
    time.sleep(0.3)  # The last engine's threads may still spin.
    engine(**inputs)
    times = [time.perf_counter()]
    while times[-1] - times[0] < SECONDS:
        engine(**inputs)
        times.append(time.perf_counter())
    return (times[-1] - times[0]) / (len(times) - 1)


def compare(contenders: dict[str, Callable], inputs: Inputs) -> list[str]:
    """Return a table's cells: our time for a call, then our speed-up over each other engine."""
    times = {name: [] for name in contenders}
    for round_index in range(ROUNDS):
        for name in in_turn(contenders, round_index):
            times[name].append(seconds_per_call(contenders[name], inputs))
    ours, *others = times.values()
    speed_ups = [speed_up_cell(ratios(theirs, ours)) for theirs in others]
    return [f"{1000 * median(ours):.1f}", *speed_ups]


@click.command(help=__doc__)
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
@torch.no_grad()
def main(work: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    example = sentences(2, 9)
    image = {"pixel_values": torch.randn(1, 3, 224, 224)}
    encoder_model = transformers.AutoModel.from_pretrained(ENCODER)
    encoder = engines(encoder_model, example, dict.fromkeys(example, sizes), work, threads)
    classifier_model = transformers.AutoModelForImageClassification.from_pretrained(CLASSIFIER)
    classifier = engines(classifier_model, image, None, work, threads)

    peers = list(encoder)[1:]
    rows = [["case", "our ms", *(f"speed-up over {name}" for name in peers)]]
    for batch, length in ((1, 16), (1, 128), (16, 64)):
        rows.append([f"MiniLM, {batch} x {length} tokens", *compare(encoder, sentences(batch, length))])
    rows.append(["ViT, one image", *compare(classifier, image)])
    click.echo(markdown_table(rows))


if __name__ == "__main__":
    main()
