"""Runs a compiled torch module. `qcompile.compile_module` returns a `Module`, and so can `qcompile.load`."""

import logging
import sys
import threading
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias, cast

import ml_dtypes
import numpy as np

from qcompile.errors import ArtifactError, DeviceError, InputError
from qcompile.runtime.artifact.integrity import load_one_version
from qcompile.runtime.artifact.manifest import ENTRY_POINT, Manifest, read_manifest
from qcompile.runtime.artifact.signature import Array, Call, Constant, Fields, Tree, is_tensor
from qcompile.runtime.artifact.step import NO_STATE
from qcompile.runtime.devices.cores import giving_way_to_workers
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.runtime.devices.gpus import cause_of
from qcompile.runtime.devices.host import choose_threads
from qcompile.runtime.devices.placement import explained_loading, place
from qcompile.runtime.devices.program import Program
from qcompile.runtime.runners.cpu import CpuMemory

TorchTensor: TypeAlias = Any
"""A `torch.Tensor`. The runtime never imports torch: a caller who has tensors has done that."""


class Outputs(dict[str, Any]):
    """A dict whose items are attributes too, as in transformers' results."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class LoadedBuild:
    """The build that suits the device best, as a function of flat lists of arrays."""

    def __init__(self, path: Path, manifest: Manifest, threads: int, device: str | None) -> None:
        placement = place(path, manifest, device)
        self.device = placement.device
        self._gpu = placement.gpu
        self._lock = threading.Lock()
        with explained_loading(path, manifest, placement, NO_STATE):
            self._memory = GpuMemory(self._gpu.open()) if self._gpu else CpuMemory(threads)
            vmfb = (path / placement.build.vmfb).read_bytes()
            self._program = Program(self._memory.device, vmfb, path / placement.build.weights)
        self.notes = placement.notes(path)

    def __call__(self, arrays: list[np.ndarray], dtypes: list[str]) -> list[np.ndarray]:
        """Run the entry point on `arrays`, and return its results, which have the given `dtypes`."""
        with self._lock:
            if self._gpu:
                self._gpu.bind_thread()
            try:
                inputs = [self._memory.view_of(array) for array in arrays]
                with giving_way_to_workers():
                    views = self._program(ENTRY_POINT, inputs, *range(len(dtypes)))
            except (RuntimeError, ValueError) as error:
                shapes = ", ".join(str(list(array.shape)) for array in arrays[:8])
                raise InputError(f"the module cannot take the shapes {shapes} ({cause_of(error)})") from error
            return [self._memory.read(view, np.dtype(dtype)) for view, dtype in zip(views, dtypes, strict=True)]


def _load(path: Path, manifest: Manifest, threads: int, device: str | None) -> LoadedBuild:
    """Load the best build, and warn of anything that slows it down."""
    loaded = LoadedBuild(path, manifest, threads, device)
    for note in loaded.notes:
        logging.getLogger("qcompile").warning("%s", note)
    return loaded


class Module:
    """A compiled torch module. Call it as the original was called.

    It returns tensors if it is given any, and otherwise NumPy arrays. With `may_wait`, a machine that cannot run the
    artifact is an error only once the module is called.
    """

    def __init__(self, path: Path, threads: int | None, device: str | None, *, may_wait: bool = False) -> None:
        self.path = path
        self.threads = choose_threads(threads)
        load_one_version(path, lambda: self._open(device, may_wait))

    def _open(self, device: str | None, may_wait: bool) -> None:
        manifest = read_manifest(self.path)
        assert manifest.signature
        self._signature = manifest.signature
        self._loaded = cache(partial(_load, self.path.resolve(), manifest, self.threads, device))
        """Returns the loaded build. After a failure, the next call tries again."""
        try:
            self._loaded()
        except (ArtifactError, DeviceError):
            if not may_wait:
                raise

    @property
    def device(self) -> str:
        """The name of the device that it runs on, such as cpu or cuda:0."""
        return self._loaded().device

    def __call__(self, *args: object, **kwargs: object) -> Any:
        signature = self._signature
        call = Call(signature, args, kwargs)
        inputs = [call.given[index] for index in range(len(call.given))]
        build = self._loaded()
        results = build([as_array(value) for value in inputs], signature.result_dtypes)

        for input_index, result_index in signature.updates.items():
            _overwrite(inputs[input_index], results[result_index])

        tensors = [value for value in inputs if is_tensor(value)]
        if tensors:
            results = [as_tensor(result).to(tensors[0].device) for result in results]
        return _unflatten(signature.result, results)


def as_array(value: np.ndarray | TorchTensor) -> np.ndarray:
    """Return a tensor or an array as a C-ordered NumPy array, without a copy where that is possible."""
    if not is_tensor(value):
        return np.asarray(value, order="C")
    torch = sys.modules["torch"]
    tensor = cast(TorchTensor, value).detach().cpu()
    if tensor.dtype == torch.bfloat16:  # NumPy has no bfloat16 of its own, so the bits cross as int16.
        bits = tensor.view(torch.int16).numpy()
        return np.asarray(bits.view(ml_dtypes.bfloat16), order="C")
    return np.asarray(tensor.numpy(), order="C")


def as_tensor(array: np.ndarray) -> TorchTensor:
    """Return a tensor that shares the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype == ml_dtypes.bfloat16:
        bits = torch.from_numpy(array.view(np.int16))
        return bits.view(torch.bfloat16)
    return torch.from_numpy(array)


def _overwrite(argument: np.ndarray | TorchTensor, values: np.ndarray) -> None:
    """Copy `values` into an argument that the original module changed in place."""
    if is_tensor(argument):
        cast(TorchTensor, argument).detach()[...] = as_tensor(values)
    else:
        argument[...] = values


def _unflatten(tree: Tree, results: Sequence[np.ndarray | TorchTensor]) -> object:
    """Arrange the entry point's flat results in the dicts, tuples and lists that the original module returned."""
    if isinstance(tree, Constant):
        return tree.value
    if isinstance(tree, Array):
        result = results[tree.index]
        return result.item() if tree.is_number else result
    if isinstance(tree, Fields):
        return Outputs({name: _unflatten(field, results) for name, field in tree.fields.items()})
    items = [_unflatten(item, results) for item in tree.items]
    return tuple(items) if tree.is_tuple else items
