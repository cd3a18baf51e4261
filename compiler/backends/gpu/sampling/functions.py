"""The public functions `sample`, which picks a step's tokens, and `feed`, which hands them to the next step."""

from qcompile.compiler.backends.gpu.common.kernel import THREADS, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.sampling.chunks import SUMMARY_WORDS, Chunks
from qcompile.compiler.backends.gpu.sampling.pick import pick_kernel
from qcompile.compiler.backends.gpu.sampling.sort import chunks_kernel
from qcompile.compiler.mlir.builder import I32, comma_separated
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.runtime.artifact.gpu_calls import FEED, SAMPLE, SETTING_WORDS

_WORDS = TensorType((None,), I32)


def feed_kernel(name: str, platform: Platform) -> str:
    """Generate the kernel that fills in the tokens which the host did not know when it queued the step.

    Operands: tokens `[rows]`, and the last step's chosen tokens.
    Result: the tokens, with each -1 - n replaced by the nth chosen one.
    """
    kernel = GpuKernel(name, platform, leading=(None,))
    tokens = kernel.input_rows(item=I32)
    chosen = kernel.input(_WORDS)
    result = kernel.output_rows(item=I32)
    row = kernel.workgroup(0) * THREADS + kernel.thread
    with kernel.code.when(row < kernel.rows):
        token = tokens[row]
        earlier_row = (token ^ -1).max(0)  # Flipping the bits of -1 - n gives n.
        earlier_token = chosen[earlier_row].max(0)  # A row that failed has -1. Its sequence is about to end.
        result[row] = (token < 0).select(earlier_token, token)
    return kernel.finish(kernel.host_rows().ceil_div(THREADS))


def sampling_functions(platform: Platform, chunks: Chunks) -> list[str]:
    """Return the IR of `feed` and `sample`, and of their kernels."""
    logits = TensorType((None, chunks.vocabulary))
    settings = TensorType((None, SETTING_WORDS), I32)
    summaries = TensorType((None, chunks.count, SUMMARY_WORDS), I32)
    sorted_floats = TensorType((None, chunks.count, chunks.length))
    sorted_tokens = TensorType((None, chunks.count, chunks.length), I32)
    types = comma_separated([summaries, sorted_floats, sorted_tokens, sorted_floats])
    return [
        feed_kernel("feed_tokens", platform),
        chunks_kernel("sample_chunks", platform, chunks),
        pick_kernel("sample_pick", platform, chunks),
        f"""
func.func @{FEED}(%tokens: {_WORDS}, %chosen: {_WORDS}) -> {_WORDS} {{
  %fed = call @feed_tokens(%tokens, %chosen) : ({_WORDS}, {_WORDS}) -> {_WORDS}
  return %fed : {_WORDS}
}}
func.func @{SAMPLE}(
    %logits: {logits}, %settings: {settings}, %masks: {_WORDS}, %chosen: {_WORDS} {{iree.abi.output = 0 : index}}
) -> {_WORDS} {{
  %chunks:4 = call @sample_chunks(%logits, %settings, %masks) : ({logits}, {settings}, {_WORDS}) -> ({types})
  %tokens = call @sample_pick(%settings, %chunks#0, %chunks#1, %chunks#2, %chunks#3, %chosen)
      : ({settings}, {types}, {_WORDS}) -> {_WORDS}
  return %tokens : {_WORDS}
}}
""",
    ]
