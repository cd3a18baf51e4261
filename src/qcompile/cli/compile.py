"""`qcompile compile` and `qcompile rebuild`."""

import logging
from pathlib import Path
from typing import Any

import click

import qcompile
from qcompile.cli.parameters import PATH, PRECISION, one_of, option_group
from qcompile.errors import compiler_needed
from qcompile.runtime.artifact.paging import CACHE_FORMATS


def _be_verbose(context: click.Context, option: click.Parameter, verbose: bool) -> None:
    if verbose:
        logging.getLogger("qcompile").setLevel(logging.DEBUG)


_TARGETS = "llvm-cpu, cuda or vulkan, or several with commas."
_build_options = option_group(
    click.option(
        "--target-cpu",
        metavar="CPU",
        default="host",
        help="A level (amx, avx512-zen, avx512-vnni, avx-vnni, avx2, arm-i8mm, arm-dotprod) or an LLVM CPU name."
        "  [default: host]",
    ),
    click.option(
        "--target-arch",
        metavar="GPU",
        help="Such as sm_80 or rdna3, or several with commas.  [default: builds for old and for new GPUs]",
    ),
    click.option("--kernels", type=one_of("tuned", "reference"), help="reference is plain linalg.  [default: tuned]"),
    click.option("--iree-flag", "iree_flags", metavar="FLAG", multiple=True, help="For iree-compile. Repeatable."),
    click.option("--dump-executables", is_flag=True, help="Keep each kernel's source and assembly in ir/."),
    click.option(
        "-v", "--verbose", is_flag=True, expose_value=False, callback=_be_verbose, help="Show each command that runs."
    ),
)


@click.command("compile")
@click.argument("model")
@click.option("--precision", type=PRECISION, help="Of the linear layers.  [default: int4, or the checkpoint's]")
@click.option("--task", type=one_of("generate", "embed", "rerank"), help="[default: as the model's files say]")
@click.option("--group-size", type=int, help="Weights that share a scale.  [default: 64]")
@click.option("--symmetric", is_flag=True, help="Store no zero points.")
@click.option("--zero-point", type=one_of("int", "float"), help="[default: int]")
@click.option("--lm-head", type=PRECISION, help="Of the head and embedding.  [default: int8, or a float --precision]")
@click.option("--method", type=one_of("rtn", "awq", "gptq", "best"), help="All but rtn calibrate.  [default: rtn]")
@click.option("--calibration", type=PATH, metavar="FILE", help="Text or JSONL.  [default: text by the model itself]")
@click.option(
    "--layer", "layers", metavar="PATTERN=PRECISION", multiple=True, help="Such as down_proj=int8. Repeatable."
)
@click.option("--size", metavar="SIZE", help="Such as 900MB. Each layer gets from 2 to 8 bits, as it needs them.")
@click.option("--bits-per-weight", type=float, metavar="X", help="The same, as bits for each parameter, from 2.5 up.")
@click.option("--activations", type=one_of("fp8"), help="With fp8 weights, round their inputs to fp8 too.")
@click.option("--kv-cache", type=one_of(*CACHE_FORMATS), help="[default: fp16; fp32 at that precision]")
@click.option("--target", metavar="TARGET", help=f"{_TARGETS}  [default: llvm-cpu]")
@_build_options
@click.option("--lora", metavar="ADAPTER", help="A PEFT adapter's folder or hub id, to merge before quantizing.")
@click.option("--dump-passes", type=PATH, metavar="DIR", help="Write the IR after each step there.")
@click.option(
    "--stop-after",
    type=one_of("export", "fuse", "torch", "linalg", "compiled"),
    help="Print the path of that IR, and make no artifact.",
)
@click.option("--revision", help="A branch, tag or commit of a hub model.")
@click.option("--chat-template", type=PATH, metavar="FILE", help="Replaces the model's.")
@click.option("-o", "--output", metavar="DIR", help="[default: artifacts/NAME-PRECISION-TARGET]")
@click.option("--force", is_flag=True, help="Compile even if the artifact is up to date.")
def compile_command(model: str, **given: Any) -> None:
    """Compile MODEL: a hub id, a local folder, a GGUF file, or an alias such as llama-7b."""
    keywords = {name: value for name, value in given.items() if value is not None}
    click.echo(qcompile.compile(model, **keywords))


@click.command("rebuild")
@click.argument("artifact", type=PATH)
@click.option("--target", metavar="TARGET", help=f"{_TARGETS}  [default: the artifact's]")
@_build_options
@click.option("--from-ir", type=PATH, metavar="FILE", help="An edited copy of ir/linalg.mlir, which takes its place.")
def rebuild_command(artifact: Path, from_ir: Path | None, **given: Any) -> None:
    """Make a new vmfb from ARTIFACT alone, for another CPU, GPU or IREE release."""
    with compiler_needed():
        from qcompile.compiler.options.build_options import BuildRequest
        from qcompile.compiler.pipelines.driver import rebuild_artifact

        rebuild_artifact(artifact, BuildRequest(**given), from_ir)
    click.echo(artifact)
