"""`manifest.json`: what an artifact is, where it came from, and what it needs. See docs/artifacts.md."""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from qcompile.errors import ArtifactError, InputError
from qcompile.runtime.artifact.encoding import EncoderInfo
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.artifact.migrations import migrate
from qcompile.runtime.artifact.paging import CacheShape
from qcompile.runtime.artifact.recipe import Recipe
from qcompile.runtime.artifact.signature import Signature
from qcompile.runtime.artifact.step import StateSizes, StepDescription, find_contradiction, find_unknown

MANIFEST = "manifest.json"
FORMAT = "qcompile-artifact"
FORMAT_VERSION = 2

TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
RESCALING = "rescaling.safetensors"
IR_FILES = {"torch": "ir/torch.mlir", "linalg": "ir/linalg.mlir"}
LINALG_BYTECODE = "ir/linalg.mlirbc"

CPU_TARGET = "llvm-cpu"
GPU_TARGETS = ("cuda", "vulkan")
TARGETS = (CPU_TARGET, *GPU_TARGETS)
TENSOR_CORES_FROM = 80

ENTRY_POINT = "step"
DECODE_ENTRY_POINT = "decode"
"""A GPU build's variant of the step for one row."""
PREFILL_ENTRY_POINT = "prefill"
"""A GPU build's variant of the step for many rows."""
ANY_ROWS = 2**31 - 1
PARAMETER_SCOPE = "model"
FORWARD = "forward"
"""The function with the model's ops, which an entry point calls."""
IN_MEMORY = " (in memory)"
"""The suffix of a source's name, if that source was a Python object."""


def compute_capability(architecture: str) -> int:
    """Return the number in a CUDA architecture's name: 80 for sm_80."""
    return int(architecture.strip("sm_af"))


class Source(msgspec.Struct, frozen=True):
    """The model from which an artifact was compiled."""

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
    """How many such matrices are stacked in it, or 0 for a single matrix."""
    is_transposed: bool = False
    """Whether the source model has it as `[inputs, outputs]`."""


class ModelInfo(msgspec.Struct, frozen=True):
    """The model's sizes."""

    architecture: str
    parameters: int
    vocabulary: int
    context: int
    """The length that the model's config states."""
    longest_context: int
    caches: list[CacheShape]
    layers: list[Layer]
    windows: list[int] = []
    """The sliding window of each cache's attention, or 0 if it has none."""
    experts_per_token: int = 0


class TextInfo(msgspec.Struct, frozen=True):
    """What the model's own files say about generating text."""

    eos_ids: list[int]
    special_tokens: dict[str, str]
    """Variables of the chat template, such as `bos_token`."""
    sampling: dict[str, int | float]
    """The model's own defaults for generation."""
    stop_strings: list[str] = []
    """Texts that end an answer as an EOS does, unless the answer has a format."""
    response_template: dict[str, Any] | None = None
    """The tokenizer's description of an answer's parts, as transformers reads it."""


class BuildOptions(msgspec.Struct, frozen=True):
    """Everything that decides a vmfb, besides the linalg IR."""

    target: str
    cpu: str
    """The CPU level, or nothing for a GPU."""
    architecture: str
    """The processor's architecture, such as x86_64, sm_80 or rdna3."""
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
    """Group the builds' architectures by target, in their order."""
    architectures: dict[str, list[str]] = {}
    for build in builds:
        architectures.setdefault(build.target, []).append(build.architecture)
    return architectures


class Build(msgspec.Struct, frozen=True):
    """One vmfb, for one target and one architecture."""

    options: BuildOptions
    vmfb: str
    weights: str
    compiled_ir: str
    dispatches: int
    """The number of dispatches in a step of one row."""
    layer_kernels: dict[str, str]
    """The kernel that reads each weight matrix, or "reference"."""
    tuned_kernels: dict[str, int]
    """How often a step launches each kind of tuned kernel."""
    generated_ops: dict[str, int]
    """The ops for which IREE generated the code."""
    notes: list[str]
    """Why something missed the tuned kernels."""
    prefill_kernels: dict[str, int] = {}
    """The same as `tuned_kernels`, for a GPU's step of many rows."""
    vulkan_features: list[str] = []
    """What a Vulkan device must have, by Vulkan's names."""
    entry_points: dict[str, int] = {}
    """The variants of the step, smallest first, each with the most rows that it is meant for."""
    calling_convention: int = 1
    """How a language model's entry points are called on a GPU."""

    def entry_point_for(self, rows: int) -> str:
        """Return the smallest variant of the step that takes this many rows."""
        return next(name for name, most_rows in self.entry_points.items() if rows <= most_rows)

    def has_reference_op(self, kind: str) -> bool:
        """Whether IREE generated the code for some op whose kind ends with `kind`, as an edited op's does."""
        return any(generated.endswith(kind) for generated in self.generated_ops)


class Manifest(msgspec.Struct, frozen=True):
    """The content of `manifest.json`, in the current format."""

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
    """The builds. Those of one target go from the least demanding to the most."""
    files: dict[str, int]
    """The size of each other file in the folder."""
    adapter: str | None = None
    """The hub id or the absolute path of the LoRA adapter that was merged."""
    is_edited: bool = False
    """Whether its linalg IR is the user's."""
    step: StepDescription | None = None
    """A language model's inputs, outputs and state."""
    signature: Signature | None = None
    """The arguments and results of a module from `compile_module`. Its `model` has no vocabulary or context."""
    encoder: EncoderInfo | None = None
    """What an embedding model or a cross-encoder has besides its `signature`."""
    checksums: dict[str, str] = {}
    """The SHA-256 of each of the `files`. Format 1 has none."""
    weights_modified_ns: int = 0
    """The weights file's modification time. While that is unchanged, a compile does not check the file again."""
    sizes_checksum: str = ""
    """The checksum of `model`, `step` and `signature`, which size the memory that compiled code indexes unchecked."""

    @property
    def weights(self) -> str:
        """The name of the weights file, which all builds share."""
        return self.builds[0].weights

    @property
    def build_options(self) -> list[BuildOptions]:
        return [build.options for build in self.builds]

    @property
    def notes(self) -> list[str]:
        """The notes of all builds, each once."""
        return list(dict.fromkeys(note for build in self.builds for note in build.notes))

    def state_bytes(self, sizes: StateSizes) -> int:
        """Return the size of the step's state, when it is loaded with these sizes. A module has no state."""
        return sum(state.bytes_with(sizes) for state in self.step.state) if self.step else 0

    def builds_for(self, target: str, folder: Path) -> list[Build]:
        """Return the target's builds. If there is none, the error says how to add one."""
        built = list(architectures_by_target(self.build_options))
        if target not in built:
            remedy = shlex.join(["qcompile", "rebuild", str(folder), "--target", ",".join([*built, target])])
            raise ArtifactError(f"{folder} has no build for {target}, only for {' and '.join(built)}. Run `{remedy}`")
        return [build for build in self.builds if build.options.target == target]

    def build_for(self, target: str, folder: Path, architecture: str | None = None) -> Build:
        """Return the target's build for that architecture, or else its most demanding one."""
        builds = {build.options.architecture: build for build in self.builds_for(target, folder)}
        if architecture is None:
            return list(builds.values())[-1]
        if architecture not in builds:
            raise InputError(f"{folder} has no {target} build for {architecture}. Choose from {', '.join(builds)}")
        return builds[architecture]

    def write(self, folder: Path) -> None:
        """Write the manifest into `folder`, with a fresh `sizes_checksum`."""
        checksum = _sizes_checksum(msgspec.json.encode(self))
        content = msgspec.json.encode(msgspec.structs.replace(self, sizes_checksum=checksum))
        (folder / MANIFEST).write_bytes(msgspec.json.format(content, indent=1) + b"\n")

    def compile_command(self, folder: Path) -> str:
        """Return the command that makes this artifact again from its source model."""
        if self.source.model.endswith(IN_MEMORY):
            function = "compile_module" if self.signature and not self.encoder else "compile"
            return f"qcompile.{function}(..., force=True)"
        words = ["qcompile", "compile", self.source.model, *self.recipe.flags()]
        if self.calibration_file:
            words += ["--calibration", self.calibration_file]
        if self.adapter:
            words += ["--lora", self.adapter]
        gpu_architectures = dict.fromkeys(options.architecture for options in self.build_options if not options.cpu)
        if gpu_architectures:
            targets = architectures_by_target(self.build_options)
            words += ["--target", ",".join(targets), "--target-arch", ",".join(gpu_architectures)]
        if self.source.requested_revision:
            words += ["--revision", self.source.requested_revision]
        if self.recipe.chat_template:
            words += ["--chat-template", str(folder / CHAT_TEMPLATE)]
        return shlex.join([*words, "-o", str(folder), "--force"])


def file_sizes(folder: Path) -> dict[str, int]:
    """Return the size of each file in `folder` but the manifest, by its relative path."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / MANIFEST)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def _sizes_checksum(manifest: bytes) -> str:
    """Hash the JSON's values, and not this version's structs, so that the checksum holds in later versions."""
    content = msgspec.json.decode(manifest)
    covered = [content["model"], content.get("step"), content.get("signature")]
    return hashlib.sha256(msgspec.json.encode(covered, order="sorted")).hexdigest()


class _Header(msgspec.Struct):
    format: str
    format_version: int


def is_artifact(folder: Path) -> bool:
    """Whether qcompile wrote this folder, in any version, even if the manifest has since been cut short."""
    return (folder / MANIFEST).is_file() and f'"{FORMAT}"'.encode() in (folder / MANIFEST).read_bytes()


def read_manifest(folder: Path) -> Manifest:
    """Read the manifest of an artifact of any released format, and return it in the current one."""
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
        manifest = msgspec.json.decode(migrate(content, version), type=Manifest)
        if manifest.sizes_checksum not in ("", _sizes_checksum(content)):
            raise _damaged(folder, "the model's sizes do not match their checksum")
    except msgspec.DecodeError as error:
        raise _damaged(folder, str(error)) from error
    return manifest


def read_language_model(folder: Path) -> Manifest:
    """Read the manifest of a language model whose `step` this runtime can follow, and refuse any other."""
    manifest = read_manifest(folder)
    if manifest.encoder:
        raise InputError(f"{folder} generates no text: its task is to {manifest.recipe.task}. See docs/embeddings.md")
    if manifest.signature:
        raise InputError(
            f"{folder} is a compiled module, not a language model. Call it from Python, after qcompile.load"
        )
    if manifest.step is None:
        raise _damaged(folder, "it does not describe the step")
    if unknown := find_unknown(manifest.step):
        raise ArtifactError(
            f"the step of {folder} has {unknown}, which this qcompile does not know. "
            f"Upgrade qcompile, or run `{manifest.compile_command(folder)}`"
        )
    if contradiction := find_contradiction(manifest.step, manifest.model.vocabulary, manifest.model.caches):
        raise _damaged(folder, contradiction)
    return manifest


def _damaged(folder: Path, cause: str) -> ArtifactError:
    return ArtifactError(f"{folder / MANIFEST} is damaged ({cause}). Rebuild it with `qcompile compile MODEL --force`")
