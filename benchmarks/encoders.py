"""Compiled encoders against PyTorch and ONNX Runtime. docs/performance.md has the method."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

import qcompile
from contenders import markdown_table
from paired_rounds import in_turn, ratios, speed_up_cell

ROUNDS = 5
SECONDS = 1.5
"""The least time for which an engine runs in each round."""
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "google/vit-base-patch16-224"
CONVOLUTIONAL = "microsoft/resnet-50"
SENTENCES = 512

Inputs = dict[str, torch.Tensor]


def sentences(batch: int, length: int) -> Inputs:
    """Return an encoder's inputs for random tokens."""
    return {
        "input_ids": torch.randint(1000, 20000, (batch, length)),
        "attention_mask": torch.ones(batch, length).long(),
    }


def onnx_sessions(
    model: torch.nn.Module, example: Inputs, dynamic: dict | None, work: Path, threads: int
) -> dict[str, onnxruntime.InferenceSession]:
    plain = work / f"{type(model).__name__}.onnx"
    quantized = plain.with_suffix(".int8.onnx")
    if not quantized.exists():
        program = torch.onnx.export(model, kwargs=example, dynamic_shapes=dynamic, verbose=False)
        program.save(plain)
        quantize_dynamic(plain, quantized, ["MatMul"], weight_type=QuantType.QInt8, per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    files = {"ONNX Runtime fp32": plain, "ONNX Runtime int8": quantized}
    return {name: onnxruntime.InferenceSession(file, options) for name, file in files.items()}


def engines(
    model: torch.nn.Module, example: Inputs, dynamic: dict | None, work: Path, threads: int
) -> dict[str, Callable]:
    """Convert the model for each engine, and return a function that runs it there. Ours comes first."""
    output = work / type(model).__name__
    artifact = qcompile.compile_module(model, example, "int8", dynamic_shapes=dynamic, output=output).path

    def run(session: onnxruntime.InferenceSession, **inputs: torch.Tensor) -> list:
        return session.run(None, {key: tensor.numpy() for key, tensor in inputs.items()})

    sessions = onnx_sessions(model, example, dynamic, work, threads)
    peers = {name: partial(run, session) for name, session in sessions.items()}
    return {"qcompile int8": qcompile.load(artifact, threads), "PyTorch fp32": model} | peers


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


def _minilm() -> tuple[torch.nn.Module, Inputs, dict]:
    """Return the encoder, an example, and its dynamic sizes."""
    example = sentences(2, 9)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    return transformers.AutoModel.from_pretrained(ENCODER), example, dict.fromkeys(example, sizes)


def transformer_modules(work: Path, threads: int) -> None:
    image = {"pixel_values": torch.randn(1, 3, 224, 224)}
    encoder = engines(*_minilm(), work, threads)
    classifier_model = transformers.AutoModelForImageClassification.from_pretrained(CLASSIFIER)
    classifier = engines(classifier_model, image, None, work, threads)

    peers = list(encoder)[1:]
    rows = [["case", "our ms", *(f"speed-up over {name}" for name in peers)]]
    for batch, length in ((1, 16), (1, 128), (16, 64)):
        rows.append([f"MiniLM, {batch} x {length} tokens", *compare(encoder, sentences(batch, length))])
    rows.append(["ViT, one image", *compare(classifier, image)])
    click.echo(markdown_table(rows))


def convolutions(work: Path, threads: int) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(CONVOLUTIONAL)
    image = {"pixel_values": torch.randn(1, 3, 224, 224)}
    artifact = qcompile.compile_module(model, image, "int8", output=work / "resnet").path
    cells = compare({"ours": qcompile.load(artifact, threads), "PyTorch": model}, image)
    click.echo(markdown_table([["case", "our ms", "speed-up over PyTorch fp32"], ["ResNet-50, one image", *cells]]))


def embeddings(work: Path, threads: int, text: Path) -> None:
    """Embed a file's first sentences, from their text to their vectors."""
    found = re.findall(r"[A-Z][^.?!=\n]{10,}[.?!]", text.read_text(encoding="utf-8"))[:SENTENCES]
    encoder = qcompile.load(qcompile.compile(ENCODER, output=work / "minilm"), threads, kind=qcompile.Encoder)
    session = onnx_sessions(*_minilm(), work, threads)["ONNX Runtime int8"]
    tokenizer = Tokenizer.from_pretrained(ENCODER)
    tokenizer.no_padding()
    tokenizer.enable_truncation(encoder.context)

    def with_onnx_runtime(texts: list[str], batch_size: int) -> np.ndarray:
        """Sort the texts by length and pad each batch to its longest, as sentence-transformers does."""
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(each) for each in tokens])
        vectors = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(texts), batch_size):
            batch = order[start : start + batch_size]
            ids = np.zeros((len(batch), len(tokens[batch[-1]])), np.int64)
            for row, index in zip(ids, batch, strict=True):
                row[: len(tokens[index])] = tokens[index]
            mask = (ids > 0).astype(np.int64)
            rows, *_ = session.run(None, {"input_ids": ids, "attention_mask": mask})
            vectors[batch] = np.einsum("tlw,tl->tw", rows, mask.astype(np.float32))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    peers = {f"ONNX Runtime int8, batches of {size}": partial(with_onnx_runtime, batch_size=size) for size in (8, 32)}
    contenders = {"qcompile int8": encoder.embed} | peers
    expected = SentenceTransformer(ENCODER).encode(found)
    for name, embed in contenders.items():
        cosines = (embed(found) * expected).sum(1)
        click.echo(
            f"{name}: cosine with sentence-transformers' at least {cosines.min():.4f}, mean {cosines.mean():.4f}"
        )
    headings = ["case", "our ms", *(f"speed-up over {name}" for name in peers)]
    click.echo(markdown_table([headings, [f"{len(found)} sentences", *compare(contenders, {"texts": found})]]))


@click.command(help=__doc__)
@click.option("--text", type=click.Path(exists=True, path_type=Path), help="Also embed the sentences of this file.")
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
@torch.no_grad()
def main(text: Path | None, work: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    work.mkdir(parents=True, exist_ok=True)
    transformer_modules(work, threads)
    convolutions(work, threads)
    if text:
        embeddings(work, threads, text)


if __name__ == "__main__":
    main()
