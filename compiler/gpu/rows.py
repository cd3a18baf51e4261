"""Kernels that give each row a workgroup: the embedding, RMS norm, and the greedy choice of a token."""

from qcompile.compiler.gpu.kernel import THREADS, Kernel, widest_item
from qcompile.compiler.gpu.matvec import dot
from qcompile.compiler.gpu.operands import QUAD, RUN, Weights
from qcompile.compiler.gpu.platforms import Platform
from qcompile.compiler.layout import PANEL, PackedMatrix
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType

_EXPONENT = 0x7F800000


def embedding_kernel(name: str, platform: Platform, leading: Shape, matrix: PackedMatrix) -> str:
    """(tokens, weights) -> rows"""
    kernel = Kernel(name, platform, leading)
    tokens, weights = kernel.input_rows(item=I32), Weights(kernel, matrix)
    result, row = kernel.output_rows(matrix.inputs), kernel.workgroup(0)
    token = tokens[row].to(INDEX)
    with kernel.each(weights.runs) as run:
        quad = [each.weights() for each in weights.run(token // PANEL, token % PANEL // QUAD, run)]
        for at, (weight, *others) in enumerate(zip(*quad, strict=True)):
            for place, other in enumerate(others, 1):
                weight = (token % QUAD).equals(place).select(other, weight)
            with kernel.code.when(run * RUN + at < matrix.inputs):
                result[row * matrix.inputs + run * RUN + at] = weight
    return kernel.finish(kernel.host_rows())


def rms_norm_kernel(name: str, platform: Platform, leading: Shape, width: int, epsilon: float) -> str:
    """(rows, weight) -> normalized rows"""
    kernel, item = Kernel(name, platform, leading), widest_item(width)
    code, items = kernel.code, width // (item.lanes or 1)
    source, weight = kernel.input_rows(width, item=item), kernel.input(TensorType((width,)), item)
    result, sums, start = kernel.output_rows(width, item=item), kernel.shared(THREADS), kernel.workgroup(0) * items
    squares = [code.constant(0.0, F32)]
    with code.loop(kernel.thread, items, THREADS, carry=squares) as at:
        numbers = source[start + at].scalars()
        squares[0] = dot(numbers, numbers, squares[0])
    sums[kernel.thread] = squares[0]
    kernel.barrier()
    total = [code.constant(0.0, F32)]
    with code.loop(0, THREADS, carry=total) as thread:
        total[0] += sums[thread]
    factor = total[0].fma(1 / width, epsilon).apply("math.rsqrt")
    with kernel.each(items) as at:
        result[start + at] = source[start + at] * factor * weight[at]
    return kernel.finish(kernel.host_rows())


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
