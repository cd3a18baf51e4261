"""Checks, before any compiled code is mapped, that an artifact is whole and can run here."""

import shlex
from importlib.metadata import version
from pathlib import Path

from qcompile.errors import ArtifactError
from qcompile.runtime import host
from qcompile.runtime.manifest import CHAT_TEMPLATE, TOKENIZER, Build, Manifest


def runnable_build(folder: Path, manifest: Manifest) -> Build:
    """The first build that this machine can run. The files under ir/ are not needed."""
    rebuild = f"Run `qcompile rebuild {shlex.quote(str(folder))}`"
    build = next((build for build in manifest.builds if not _mismatch(build)), None)
    if build is None:
        raise ArtifactError(f"{folder} {_mismatch(manifest.builds[0])}. {rebuild}")
    if damage := manifest.damage(folder, [build.weights, TOKENIZER, CHAT_TEMPLATE]):
        remedy = f"Copy it again, or rebuild it with `{manifest.compile_command(folder)}`"
        raise ArtifactError(f"{folder} is damaged: {damage}. {remedy}")
    if damage := manifest.damage(folder, [build.vmfb]):
        raise ArtifactError(f"{folder} is damaged: {damage}. {rebuild}")
    return build


def _mismatch(build: Build) -> str | None:
    options, runtime = build.options, version("iree-base-runtime")
    if options.iree_version.split(".")[:2] != runtime.split(".")[:2]:
        return f"was built with IREE {options.iree_version}, and this runtime is IREE {runtime}"
    if options.architecture != host.architecture():
        return f"was built for {options.architecture}, and this CPU is {host.architecture()}"
    if missing := sorted(set(options.cpu_features) - host.cpu_features()):
        return f"was built for {options.cpu}, and this CPU lacks {', '.join(missing)}"
    return None
