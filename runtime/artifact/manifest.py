"""`manifest.json`: what an artifact is, where it came from, and what it needs. See docs/artifacts.md."""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from qcompile.errors import ArtifactError, InputError
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.artifact.paging import CacheShape
from qcompile.runtime.artifact.recipe import Recipe
from qcompile.runtime.artifact.signature import Signature

MANIFEST = "manifest.json"
FORMAT = "qcompile-artifact"
FORMAT_VERSION = 2

TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
RESCALING = "rescaling.safetensors"
IR_FILES = {"torch": "ir/torch.mlir", "linalg": "ir/linalg.mlir"}
LINALG_BYTECODE = "ir/linalg.mlirbc"

CPU_TARGET, GPU_TARGETS = "llvm-cpu", ("cuda", "vulkan")
TARGETS = (CPU_TARGET, *GPU_TARGETS)
TENSOR_CORES_FROM = 80

ENTRY_POINT = "step"
DECODE_ENTRY_POINT, PREFILL_ENTRY_POINT = "decode", "prefill"
"""On a GPU: the same step for one row, and for many."""
ANY_ROWS = 2**31 - 1
PARAMETER_SCOPE = "model"
FORWARD = "forward"
"""The function with the model's ops, which an entry point calls."""
IN_MEMORY = " (in memory)"
"""Ends the name of a source that was a Python object."""


def compute_capability(architecture: str) -> int:
    """80 for sm_80."""
    return int(architecture.strip("sm_af"))


class Source(msgspec.Struct, frozen=True):
    model: str
    """A hub id or an absolute path."""
    requested_revision: str | None
    revision: str | None
    """The hub's commit."""
    files: dict[str, str]
    """A fingerprint of each file that was read."""


class Layer(msgspec.Struct, frozen=True):
    """One stored weight matrix."""

    name: str
    outputs: int
    inputs: int
    format: WeightFormat
    bytes: int
    experts: int = 0
    """If it is a stack of that many such matrices."""
    is_transposed: bool = False
    """The source model has it as `[inputs, outputs]`."""


class ModelInfo(msgspec.Struct, frozen=True):
    architecture: str
    parameters: int
    vocabulary: int
    context: int
    """The length that the model's config states."""
    longest_context: int
    caches: list[CacheShape]
    layers: list[Layer]
    windows: list[int] = []
    """For each cache, how many positions a token sees, or 0 for all."""
    experts_per_token: int = 0


class TextInfo(msgspec.Struct, frozen=True):
    eos_ids: list[int]
    special_tokens: dict[str, str]
    """Variables of the chat template, such as `bos_token`."""
    sampling: dict[str, int | float]
    """The model's own defaults for generation."""
    stop_strings: list[str] = []
    """Like an EOS, they end any answer that has no format."""


class BuildOptions(msgspec.Struct, frozen=True):
    """Everything that decides a vmfb, besides the linalg IR."""

    target: str
    cpu: str
    """The CPU level, or nothing for a GPU."""
    architecture: str
    """Such as x86_64, sm_80 or rdna3."""
    cpu_features: list[str]
    """What the CPU must have, by LLVM's names."""
    kernels: Literal["tuned", "reference"]
    iree_flags: list[str]
    iree_version: str
    dump_executables: bool

    @property
    def processor(self) -> str:
        return self.cpu or f"{self.target} {self.architecture}"


def architectures_by_target(builds: Sequence[BuildOptions]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for build in builds:
        found.setdefault(build.target, []).append(build.architecture)
    return found


class Build(msgspec.Struct, frozen=True):
    options: BuildOptions
    vmfb: str
    weights: str
    compiled_ir: str
    dispatches: int
    """In a step of one row."""
    layer_kernels: dict[str, str]
    """The kernel that reads each weight matrix, or "reference"."""
    tuned_kernels: dict[str, int]
    """How often a step launches each kind of tuned kernel."""
    generated_ops: dict[str, int]
    """The ops for which IREE generated the code."""
    notes: list[str]
    """Why something missed the tuned kernels."""
    prefill_kernels: dict[str, int] = {}
    """On a GPU: `tuned_kernels` of a step with many rows."""
    vulkan_features: list[str] = []
    """What a Vulkan device must have, by Vulkan's names."""
    entry_points: dict[str, int] = {}
    """The variants of the step, smallest first, each with the most rows that it is meant for."""
    calling_convention: int = 1
    """How a language model's entry points are called on a GPU."""


class Manifest(msgspec.Struct, frozen=True):
    format: str
    format_version: int
    versions: dict[str, str]
    """The packages that made the weights and the linalg IR."""
    source: Source
    recipe: Recipe
    calibration_file: str | None
    model: ModelInfo
    text: TextInfo
    builds: Annotated[list[Build], msgspec.Meta(min_length=1)]
    """Those of one target go from the least demanding to the most."""
    files: dict[str, int]
    """The size of each other file in the folder."""
    adapter: str | None = None
    """The hub id or the absolute path of the LoRA adapter that was merged."""
    is_edited: bool = False
    """Its linalg IR is the user's."""
    signature: Signature | None = None
    """Of a module from `compile_module`. Its `model` then has no vocabulary, context or caches."""
    checksums: dict[str, str] = {}
    """The SHA-256 of each of the `files`. Format 1 has none."""
    weights_modified_ns: int = 0
    """While the weights file has this time of change, a compile trusts it unread."""
    sizes_checksum: str = ""
    """Of `model` and `signature`, by which the runtime sizes the memory that compiled code indexes unchecked."""

    @property
    def weights(self) -> str:
        """The file that all builds share."""
        return self.builds[0].weights

    @property
    def build_options(self) -> list[BuildOptions]:
        return [build.options for build in self.builds]

    @property
    def notes(self) -> list[str]:
        """Those of all builds, each once."""
        return list(dict.fromkeys(note for build in self.builds for note in build.notes))

    def builds_for(self, target: str, folder: Path) -> list[Build]:
        """At least one, or the error says how to add it."""
        built = list(architectures_by_target(self.build_options))
        if target not in built:
            remedy = shlex.join(["qcompile", "rebuild", str(folder), "--target", ",".join([*built, target])])
            raise ArtifactError(f"{folder} has no build for {target}, only for {' and '.join(built)}. Run `{remedy}`")
        return [build for build in self.builds if build.options.target == target]

    def build_for(self, target: str, folder: Path, architecture: str | None = None) -> Build:
        """The target's build for that architecture, or else its most demanding one."""
        builds = {build.options.architecture: build for build in self.builds_for(target, folder)}
        if architecture is None:
            return list(builds.values())[-1]
        if architecture not in builds:
            raise InputError(f"{folder} has no {target} build for {architecture}. Choose from {', '.join(builds)}")
        return builds[architecture]

    def write(self, folder: Path) -> None:
        whole = msgspec.structs.replace(self, sizes_checksum=_sizes_checksum(msgspec.json.encode(self)))
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(whole), indent=1) + b"\n")

    def compile_command(self, folder: Path) -> str:
        """The command that makes this artifact again from its source model."""
        if self.source.model.endswith(IN_MEMORY):
            return f"qcompile.compile{'_module' if self.signature else ''}(..., force=True)"
        recipe, revision = self.recipe, self.source.requested_revision
        words = ["qcompile", "compile", self.source.model, *recipe.flags()]
        words += ["--calibration", self.calibration_file] if self.calibration_file else []
        words += ["--lora", self.adapter] if self.adapter else []
        targets = architectures_by_target(self.build_options)
        gpus = dict.fromkeys(each.architecture for each in self.build_options if not each.cpu)
        words += ["--target", ",".join(targets), "--target-arch", ",".join(gpus)] if gpus else []
        words += ["--revision", revision] if revision else []
        words += ["--chat-template", str(folder / CHAT_TEMPLATE)] if recipe.chat_template else []
        return shlex.join([*words, "-o", str(folder), "--force"])


def file_sizes(folder: Path) -> dict[str, int]:
    """Of all but the manifest."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / MANIFEST)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def _sizes_checksum(manifest: bytes) -> str:
    """Of the JSON's values, and not of this version's structs, so that it holds in later versions."""
    content = msgspec.json.decode(manifest)
    return hashlib.sha256(msgspec.json.encode([content["model"], content.get("signature")], order="sorted")).hexdigest()


class _Header(msgspec.Struct):
    format: str
    format_version: int


def is_artifact(folder: Path) -> bool:
    """Whether qcompile wrote this folder, in any version, even if the manifest has since been cut short."""
    return (folder / MANIFEST).is_file() and f'"{FORMAT}"'.encode() in (folder / MANIFEST).read_bytes()


def read_language_model(folder: Path) -> Manifest:
    if (manifest := read_manifest(folder)).signature:
        raise InputError(
            f"{folder} is a compiled module, not a language model. Call it from Python, after qcompile.load"
        )
    return manifest


def _from_version_1(manifest: Manifest) -> Manifest:
    """Add each build's entry points, which version 1 left to be understood."""

    def entry_points(build: Build) -> dict[str, int]:
        if not build.prefill_kernels:
            return {ENTRY_POINT: ANY_ROWS}
        decode = (
            {} if any(kind.endswith("paged_attention") for kind in build.generated_ops) else {DECODE_ENTRY_POINT: 1}
        )
        return decode | {ENTRY_POINT: 16, PREFILL_ENTRY_POINT: ANY_ROWS}

    builds = [msgspec.structs.replace(build, entry_points=entry_points(build)) for build in manifest.builds]
    return msgspec.structs.replace(manifest, format_version=FORMAT_VERSION, builds=builds)


def read_manifest(folder: Path) -> Manifest:
    if not is_artifact(folder):
        problem = f"it has no {MANIFEST} from qcompile" if folder.exists() else "there is no such folder"
        raise ArtifactError(f"{folder} is not an artifact: {problem}. Make one with `qcompile MODEL`")
    content = (folder / MANIFEST).read_bytes()
    try:
        version = msgspec.json.decode(content, type=_Header).format_version
        if not 1 <= version <= FORMAT_VERSION:
            raise ArtifactError(
                f"{folder} has format version {version}, and this qcompile reads up to {FORMAT_VERSION}. "
                "Upgrade qcompile, or rebuild it with `qcompile compile MODEL --force`"
            )
        manifest = msgspec.json.decode(content, type=Manifest)
        if manifest.sizes_checksum not in ("", _sizes_checksum(content)):
            raise msgspec.DecodeError("the model's sizes do not match their checksum")
        return _from_version_1(manifest) if version == 1 else manifest
    except msgspec.DecodeError as error:
        raise ArtifactError(
            f"{folder / MANIFEST} is damaged ({error}). Rebuild it with `qcompile compile MODEL --force`"
        ) from error
