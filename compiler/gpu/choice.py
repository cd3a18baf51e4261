"""The greedy choice of a token."""

from qcompile.compiler.gpu.kernel import THREADS, Kernel, widest_item
from qcompile.compiler.gpu.platforms import Platform
from qcompile.compiler.mlir.builder import F32, I32, Value
from qcompile.compiler.mlir.tensors import Shape

_EXPONENT = 0x7F800000


def choose_kernel(name: str, platform: Platform, leading: Shape, vocabulary: int) -> str:
    """(logits) -> the first index of each row's largest, or -1 if any of its logits is not finite"""
    kernel, item = Kernel(name, platform, leading), widest_item(vocabulary)
    code, lanes, row = kernel.code, item.lanes or 1, kernel.workgroup(0)
    logits, result = kernel.input_rows(vocabulary, item=item), kernel.output_rows(item=I32)
    largest, tokens = kernel.shared(THREADS), kernel.shared(THREADS, I32)

    def keep_better(best: list[Value], logit: Value, token: Value) -> None:
        is_better = (best[1] > -1) & ((token < 0) | (logit > best[0]) | (logit.equals(best[0]) & (token < best[1])))
        best[:] = is_better.select(logit, best[0]), is_better.select(token, best[1])

    best = [code.constant(-3.4028234e38, F32), code.constant(0, I32)]
    with code.loop(kernel.thread, vocabulary // lanes, THREADS, carry=best, unroll=4) as at:
        for lane, logit in enumerate(logits[row * (vocabulary // lanes) + at].scalars()):
            is_finite = logit.bitcast(I32) & _EXPONENT < _EXPONENT
            keep_better(best, logit, is_finite.select((at * lanes + lane).to(I32), -1))
    largest[kernel.thread], tokens[kernel.thread] = best
    kernel.barrier()
    with kernel.each(1):
        with code.loop(1, THREADS, carry=best) as thread:
            keep_better(best, largest[thread], tokens[thread])
        result[row] = best[1]
    return kernel.finish(kernel.host_rows())
