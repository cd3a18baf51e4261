"""Checks a compiled module against eager PyTorch on its example, so that none compiles and then gives wrong results.

It takes two steps, so that the rounding of the weights cannot hide a mistake, nor be taken for one:

1. The rewritten graph, run in torch on the original weights, must give the module's results.
2. Each build must give that graph's results on the weights as they are stored.

How far a correct result can be off depends on the module: `argmax` or `1 / x` makes much of a little rounding.
So where two results differ, the graph is run again with noise, to see how far that moves each value.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from qcompile.compiler.frontends.modules.export import Example, PyTree
from qcompile.compiler.frontends.modules.interpreter import GraphRunner
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.errors import ArtifactError, CompileError, DeviceError, InputError, first_line
from qcompile.runtime.artifact.manifest import Manifest, read_manifest
from qcompile.runtime.artifact.signature import Array, Call, Fields, Items, Signature, Tree
from qcompile.runtime.instance import choose_threads
from qcompile.runtime.module import LoadedBuild, as_array, as_tensor

_log = logging.getLogger("qcompile")

_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-6
_NOISES = (2, 4, *[8] * 22)
"""The strength of each noisy run. They stop once the difference is explained, which mostly takes one or two."""
_MOVED_PER_OUTLIER = 200
"""One in this many values that noise moves may still be off: it can lie at a jump that no noisy run crossed."""


class _CannotCheck(Exception):
    """torch itself gives no result to compare with."""


class _NamedResult(NamedTuple):
    name: str
    """What messages call it, such as `result[0]['logits']`."""
    value: Tensor


@torch.no_grad()
def check_module(example: Example, skeleton: Skeleton, folder: Path) -> None:
    """Raise a `CompileError` if the graph or a build in `folder` is wrong, and warn of what cannot be checked."""
    manifest = read_manifest(folder)
    try:
        _check(example, skeleton, folder, manifest)
    except _CannotCheck as error:
        _log.warning("%s is not checked against PyTorch: %s", manifest.model.architecture, error)


def _check(example: Example, skeleton: Skeleton, folder: Path, manifest: Manifest) -> None:
    signature = manifest.signature
    assert signature
    with _in_torch("it fails on its example"):
        inputs = _flat_inputs(signature, example)
        if any(tensor.isnan().any() for tensor in inputs):
            raise _CannotCheck("its example holds NaN. Give real values")
        eager = _eager_results(signature, example.cloned())
    names = [result.name for result in eager]
    eager_values = [result.value for result in eager]

    with _in_torch("its graph does not run in torch"):
        graph = GraphRunner(skeleton, inputs, is_rounded=False)
        exact = graph.results()
    difference = _difference(names, actual=exact, expected=eager_values, graph=graph, noiseless=exact)
    if difference:
        raise _refusal(manifest, "once its graph is rewritten", difference)

    graph = GraphRunner(skeleton, inputs, is_rounded=True)
    with _in_torch("it fails with rounded weights"):
        rounded = graph.results()
    for target, built in _results_of_builds(folder, manifest, inputs):
        difference = _difference(names, actual=built, expected=rounded, graph=graph, noiseless=rounded)
        if difference:
            raise _refusal(manifest, f"as built for {target}", difference)


@contextmanager
def _in_torch(failure: str) -> Iterator[None]:
    """Turn any error into a `_CannotCheck` that gives `failure` as the reason."""
    try:
        yield
    except _CannotCheck:
        raise
    except Exception as error:  # The module's code raises errors of all kinds.
        raise _CannotCheck(f"{failure} ({first_line(error)})") from error


def _refusal(manifest: Manifest, when: str, difference: str) -> CompileError:
    return CompileError(
        f"{manifest.model.architecture} differs from PyTorch on its example {when}: {difference}. Write that part with "
        "other ops, or give check=False if PyTorch leaves the result unspecified"
    )


def _flat_inputs(signature: Signature, example: Example) -> list[Tensor]:
    """Return the example's tensors in the order of the entry point's arguments."""
    given = Call(signature, example.args, example.kwargs).given
    return [given[index] for index in range(len(given))]


def _eager_results(signature: Signature, example: Example) -> list[_NamedResult]:
    """Call the module, and return its results and the arguments that it changed, in the entry point's order."""
    returned = example.module(*example.args, **example.kwargs)
    results = dict(_leaves("result", signature.result, returned))
    inputs = _flat_inputs(signature, example)
    for input_index, result_index in signature.updates.items():
        results[result_index] = _NamedResult("a changed argument", inputs[input_index])
    return [results[index] for index in range(len(results))]


def _leaves(name: str, tree: Tree, value: PyTree) -> Iterator[tuple[int, _NamedResult]]:
    """Yield each array of `value`, with its index among the entry point's results."""
    if isinstance(tree, Array):
        yield tree.index, _NamedResult(name, torch.as_tensor(value))
    elif isinstance(tree, Items):
        for index, item in enumerate(tree.items):
            yield from _leaves(f"{name}[{index}]", item, value[index])
    elif isinstance(tree, Fields):
        for key, field in tree.fields.items():
            field_value = value[key] if isinstance(value, Mapping) else getattr(value, key)
            yield from _leaves(f"{name}[{key!r}]", field, field_value)


def _results_of_builds(folder: Path, manifest: Manifest, inputs: list[Tensor]) -> Iterator[tuple[str, list[Tensor]]]:
    """Run each build that this machine can run, and warn of the others."""
    assert manifest.signature
    for build in manifest.builds:
        target = f"{build.options.target} ({build.options.cpu or build.options.architecture})"
        with_this_build = msgspec.structs.replace(manifest, builds=[build])
        try:
            loaded = LoadedBuild(folder, with_this_build, choose_threads(None), None)
        except (ArtifactError, DeviceError) as error:
            _log.warning("the build for %s is not checked against PyTorch, since this machine cannot run it", target)
            _log.debug("%s", error)
            continue
        try:
            arrays = loaded(list(map(as_array, inputs)), manifest.signature.result_dtypes)
        except InputError as error:
            raise CompileError(f"the build for {target} fails on its own example: {error}") from error
        del loaded  # The next build needs its memory.
        yield target, list(map(as_tensor, arrays))


def _difference(
    names: Sequence[str],
    *,
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    graph: GraphRunner,
    noiseless: Sequence[Tensor],
) -> str | None:
    """Describe a value that is further off than rounding explains. `noiseless` has the graph's own results."""
    for name, result, reference in zip(names, actual, expected, strict=True):
        if result.shape != reference.shape:
            return f"{name} has shape {list(result.shape)} instead of {list(reference.shape)}"

    comparisons = {index: _Comparison(actual[index], expected[index]) for index in range(len(names))}
    unexplained = _disagreeing(comparisons)
    for noise in _NOISES:
        if not unexplained:
            break
        with _in_torch("it fails with a little noise in its values"):
            noisy = graph.results(noise)
        for index, comparison in unexplained.items():
            comparison.allow_for(noisy[index], noiseless[index])
        unexplained = _disagreeing(unexplained)
    if not unexplained:
        return None
    first = min(unexplained)
    return f"{names[first]} {unexplained[first].describe()}"


class _Comparison:
    """One result against what it should be. Where that is NaN or infinite, any value will do."""

    def __init__(self, actual: Tensor, expected: Tensor) -> None:
        self._actual = actual
        self._expected = expected
        self._is_float = expected.is_floating_point()
        values = expected.double()
        self._error = _distance(actual, expected).where(values.isfinite(), 0)
        self._spread = torch.zeros_like(values)
        """How far noise has moved each value."""
        self._tolerance = torch.zeros_like(values)
        if self._is_float:
            relative = max(_RELATIVE_TOLERANCE, 2 * torch.finfo(expected.dtype).eps)
            magnitudes = values.abs().nan_to_num(0, 0)
            self._tolerance = relative * (magnitudes + magnitudes.mean()) + _ABSOLUTE_TOLERANCE

    def allow_for(self, noisy: Tensor, noiseless: Tensor) -> None:
        """Widen each value's allowance by how far a noisy run moved it."""
        moved = _distance(noisy, noiseless)
        if not self._is_float:  # An index that can change at all can change to any other.
            moved = moved.masked_fill(moved > 0, torch.inf)
        self._spread = self._spread.maximum(moved)

    def _is_wrong(self) -> Tensor:
        typical_spread = self._spread.nan_to_num(0, 0).mean()
        return self._error > self._tolerance + 2 * self._spread + typical_spread

    def agrees(self) -> bool:
        """Return whether the noise so far explains all differences, but for a few outliers."""
        moved_count = (self._spread > self._tolerance).sum()
        return bool(self._is_wrong().sum() <= moved_count // _MOVED_PER_OUTLIER)

    def describe(self) -> str:
        """Say how many values are wrong, and give the worst."""
        is_wrong = self._is_wrong()
        worst = int(self._error.where(is_wrong, 0).argmax())
        actual = float(self._actual.flatten()[worst])
        expected = float(self._expected.flatten()[worst])
        count = f"{int(is_wrong.sum())} of {is_wrong.numel()} values"
        return f"is off in {count}, such as {actual:.6g} instead of {expected:.6g}"


def _disagreeing(comparisons: Mapping[int, _Comparison]) -> dict[int, _Comparison]:
    return {index: comparison for index, comparison in comparisons.items() if not comparison.agrees()}


def _distance(one: Tensor, other: Tensor) -> Tensor:
    """Return the absolute difference, which is infinite where either value is not finite."""
    return (one.double() - other.double()).abs().nan_to_num(torch.inf, torch.inf)
