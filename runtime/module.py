"""What `qcompile.compile_module` returns, and `qcompile.load` for its artifact."""

import contextlib
import logging
import sys
import threading
from functools import cache, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from qcompile.errors import ArtifactError, DeviceError, InputError
from qcompile.runtime.artifact.integrity import load_one_version
from qcompile.runtime.artifact.manifest import ENTRY_POINT, Manifest, read_manifest
from qcompile.runtime.artifact.signature import Array, Call, Constant, Fields, Tree, is_tensor
from qcompile.runtime.devices.gpu_memory import GpuMemory
from qcompile.runtime.devices.gpus import cause_of
from qcompile.runtime.devices.placement import place
from qcompile.runtime.devices.program import Program
from qcompile.runtime.instance import choose_threads, explained_loading
from qcompile.runtime.runners.cpu import CpuMemory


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
        self.device, self._lock, build = placement.device, threading.Lock(), placement.build
        self._gpu = placement.gpu
        with explained_loading(path, manifest, placement, 0):
            self._memory = GpuMemory(placement.gpu.open()) if placement.gpu else CpuMemory(threads)
            self._program = Program(self._memory.device, (path / build.vmfb).read_bytes(), path / build.weights)
        self.notes = placement.notes(path)

    def __call__(self, arrays: list[NDArray[Any]], dtypes: list[str]) -> list[NDArray[Any]]:
        with self._lock:
            if self._gpu:
                self._gpu.bind_thread()
            try:
                views = self._program(ENTRY_POINT, list(map(self._memory.view_of, arrays)), *range(len(dtypes)))
            except (RuntimeError, ValueError) as error:
                shapes = ", ".join(str(list(each.shape)) for each in arrays[:8])
                raise InputError(f"the module cannot take the shapes {shapes} ({cause_of(error)})") from error
            return [self._memory.read(view, np.dtype(name)) for view, name in zip(views, dtypes, strict=True)]


def _load(path: Path, manifest: Manifest, threads: int, device: str | None) -> LoadedBuild:
    loaded = LoadedBuild(path, manifest, threads, device)
    for note in loaded.notes:
        logging.getLogger("qcompile").warning("%s", note)
    return loaded


class Module:
    """Call it as the torch module was called. It gives tensors if it is given any, and else NumPy arrays."""

    def __init__(self, path: Path, threads: int | None, device: str | None, *, may_wait: bool = False) -> None:
        """If it `may_wait`, a machine that cannot run the artifact is an error only once it is called."""
        self.path = path
        self.threads = choose_threads(threads)
        load_one_version(path, lambda: self._open(device, may_wait))

    def _open(self, device: str | None, may_wait: bool) -> None:
        manifest = read_manifest(self.path)
        assert manifest.signature
        self._signature, self._loaded = (
            manifest.signature,
            cache(partial(_load, self.path.resolve(), manifest, self.threads, device)),
        )
        with contextlib.suppress(*(ArtifactError, DeviceError) if may_wait else ()):
            self._loaded()

    @property
    def device(self) -> str:
        return self._loaded().device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._signature, args, kwargs)
        given = [call.given[at] for at in range(len(call.given))]
        results: list[Any] = self._loaded()([as_array(each) for each in given], self._signature.result_dtypes)
        for at, result in self._signature.updates.items():
            target = given[at].detach() if is_tensor(given[at]) else given[at]
            target[...] = as_tensor(results[result]) if is_tensor(target) else results[result]
        if tensors := [each for each in given if is_tensor(each)]:
            results = [as_tensor(each).to(tensors[0].device) for each in results]
        return _filled(self._signature.result, results)


def as_array(value: Any) -> NDArray[Any]:
    if is_tensor(value):
        torch, value = sys.modules["torch"], value.detach().cpu()
        value = (
            value.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if value.dtype == torch.bfloat16 else value.numpy()
        )
    return np.asarray(value, order="C")


def as_tensor(array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"]
    return (
        torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        if array.dtype == ml_dtypes.bfloat16
        else torch.from_numpy(array)
    )


def _filled(tree: Tree, results: list[Any]) -> Any:
    if isinstance(tree, Constant):
        return tree.value
    if isinstance(tree, Array):
        return results[tree.index].item() if tree.is_number else results[tree.index]
    if isinstance(tree, Fields):
        return Outputs({name: _filled(each, results) for name, each in tree.fields.items()})
    return (tuple if tree.is_tuple else list)(_filled(each, results) for each in tree.items)
