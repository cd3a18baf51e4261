"""qcompile and its peers. Each converts the same checkpoint with its own tools, and is timed in a fresh process."""

import hashlib
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from llama_7b import write_llama_7b
from qcompile.compiler.quantization.text import cached_windows, written_windows
from qcompile.compiler.sources.model_source import locate
from qcompile.evaluation.scores import score
from qcompile.evaluation.session import DEFAULT_WINDOWS, evaluate, reference_of, text_windows
from qcompile.prompt_file import read_documents
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.windows import WINDOW_TOKENS

# Importing the compiler sets this for torch. A peer that inherits it sleeps at each barrier, and decodes far slower.
os.environ.pop("OMP_WAIT_POLICY", None)

PROMPT_TOKENS = 256
NEW_TOKENS = 64
RANDOM_7B = "7b-shape"

Speeds = dict[str, float]
"""Tokens a second for "prefill" and "decode", and whatever else was measured."""


def run(*command: object) -> str:
    """Run a command and return its output, or exit with the end of its errors."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def convert_once(target: Path, *command: object) -> Path:
    """Run a command that writes `target`, unless it has finished before, and return `target`."""
    mark = target.with_name(f"{target.name}.done")
    if not mark.exists():
        run(*command)
        mark.touch()
    return target


@dataclass
class Setup:
    """One model, and where the tools and converted files are."""

    model: str
    work: Path
    threads: int
    llama_cpp: Path | None
    ik_llama_cpp: Path | None = None
    peer_python: Path | None = None
    """The interpreter of an environment with OpenVINO and ONNX Runtime."""
    text: Path | None = None
    """The text on which KL divergence is measured."""

    def path(self, suffix: str) -> Path:
        return self.work / f"{self.model}-{suffix}"

    @cached_property
    def location(self) -> str:
        """What `qcompile` is to compile: the model's name, or a folder of random weights."""
        if self.model != RANDOM_7B:
            return self.model
        folder = self.path("checkpoint")
        write_llama_7b(folder, tokenizer_source=replace(self, model="smollm2-135m").source)
        return str(folder)

    @cached_property
    def source(self) -> Path:
        """The folder of the model's checkpoint."""
        model = locate(self.location, None)
        return model.fetch_shards(model.fetch())[0].parent

    @cached_property
    def calibration_text(self) -> Path:
        """A file of the text that the model writes for our calibration."""
        model = locate(self.location, None)
        source = model.describe(model.fetch())
        windows = cached_windows(
            source, None, WINDOW_TOKENS, lambda: written_windows(Qcompile(self, "int8").artifact, WINDOW_TOKENS)
        )
        tokenizer = Tokenizer.from_file(str(self.source / "tokenizer.json"))
        path = self.path("calibration.txt")
        path.write_text(tokenizer.decode(windows.flatten().tolist(), skip_special_tokens=False), encoding="utf-8")
        return path

    def text_path(self, suffix: str) -> Path:
        """Return the path for a file that depends on both the model and the text."""
        digest = hashlib.sha256(self.text.read_bytes()).hexdigest()
        return self.path(f"{digest[:8]}-{suffix}")

    @cached_property
    def windows(self) -> np.ndarray:
        artifact = Qcompile(self).artifact
        return text_windows(artifact, read_manifest(artifact), read_documents(self.text), DEFAULT_WINDOWS)

    def divergence(self, logits: np.ndarray) -> float:
        """Return the KL divergence of a peer's logits for `windows`, as `qcompile eval` scores ours."""
        reference = reference_of(read_manifest(Qcompile(self).artifact))
        return score(self.windows, reference.logits(self.windows), logits).kl_divergence


@dataclass
class Qcompile:
    """Our engine, with one recipe."""

    setup: Setup
    precision: str = "int4"
    cpu: str = "host"
    batch: int = 1
    flags: str = ""

    @property
    def name(self) -> str:
        name = f"qcompile {self.precision} {self.flags}".strip()
        if self.cpu != "host":
            name += f", {self.cpu}"
        return f"{name}, {self.batch} sequences" if self.batch > 1 else name

    @cached_property
    def artifact(self) -> Path:
        flag_words = self.flags.replace("--", "").split()
        output = self.setup.path("-".join([self.precision, self.cpu, *flag_words]))
        flags = ["--precision", self.precision, "--target-cpu", self.cpu, *self.flags.split()]
        run(sys.executable, "-m", "qcompile", self.setup.location, *flags, "-o", output)
        return output

    def size(self) -> int:
        return read_manifest(self.artifact).files["weights.irpa"]

    def speeds(self, depth: int) -> Speeds:
        flags = ["--prompt-tokens", PROMPT_TOKENS, "--new-tokens", NEW_TOKENS, "--depth", depth, "--batch", self.batch]
        flags += ["--threads", self.setup.threads, "--runs", 1, "--json"]
        report = json.loads(run(sys.executable, "-m", "qcompile", "bench", self.artifact, *flags))
        rates = {phase: report[f"{phase}_tokens_per_s"] for phase in ("prefill", "decode")}
        return rates | {"bandwidth_share": report["bandwidth_share"]}

    def divergence(self) -> float:
        (report,) = evaluate(
            [self.artifact],
            self.setup.text,
            count=DEFAULT_WINDOWS,
            other=None,
            threads=self.setup.threads,
            device=None,
            layers=False,
        )
        return report["kl_divergence"]


@dataclass
class LlamaCpp:
    """llama.cpp, with one GGUF format. `build` is the folder of its build, inside its source."""

    setup: Setup
    format: str = "Q4_0"
    build: str = "build"
    converter_flags: tuple[str, ...] = ()
    has_imatrix: bool = False
    """Whether it quantizes with an importance matrix, from the text that we calibrate on."""
    _flash_attention: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"llama.cpp {self.format}"

    @property
    def _label(self) -> str:
        return f"{self.format}-imatrix" if self.has_imatrix else self.format

    def tool(self, name: str) -> Path:
        return self.setup.llama_cpp / self.build / "bin" / name

    @cached_property
    def _f16(self) -> Path:
        path = self.setup.path("f16.gguf")
        converter = self.setup.llama_cpp / "convert_hf_to_gguf.py"
        flags = ["--outtype", "f16", "--outfile", path, *self.converter_flags]
        return convert_once(path, sys.executable, converter, self.setup.source, *flags)

    @cached_property
    def _imatrix(self) -> Path:
        path = self.setup.path("imatrix.gguf")
        flags = ["-f", self.setup.calibration_text, "-c", WINDOW_TOKENS, "--parse-special", "--no-ppl"]
        flags += ["-t", self.setup.threads, "-o", path]
        return convert_once(path, self.tool("llama-imatrix"), "-m", self._f16, *flags)

    @cached_property
    def gguf(self) -> Path:
        path = self.setup.path(f"{self._label}.gguf")
        flags = ["--imatrix", self._imatrix] if self.has_imatrix else []
        return convert_once(path, self.tool("llama-quantize"), *flags, self._f16, path, self.format)

    def size(self) -> int:
        return self.gguf.stat().st_size

    @property
    def _bench(self) -> Path:
        return self.tool("llama-bench")

    def _phase_flags(self, depth: int) -> dict[str, list[object]]:
        return {
            "prefill": ["-p", PROMPT_TOKENS, "-n", 0, "-d", depth],
            "decode": ["-p", 0, "-n", NEW_TOKENS, "-d", depth + PROMPT_TOKENS],
        }

    def speeds(self, depth: int) -> Speeds:
        """Time each phase. The first call tries it with and without flash attention, and later ones use the faster."""
        speeds = {}
        for phase, flags in self._phase_flags(depth).items():
            options = self._flash_attention.get(phase, "0,1")
            flags += ["-m", self.gguf, "-t", self.setup.threads, "-fa", options, "-r", 1, "-o", "json"]
            tests = json.loads(run(self._bench, *flags))
            rates = [test["avg_ts"] for test in tests]
            best_rate, best_option = max(zip(rates, options.split(","), strict=True))
            speeds[phase] = best_rate
            self._flash_attention[phase] = best_option
        return speeds

    def divergence(self) -> float:
        """Return the KL divergence from its f16 copy, as llama-perplexity measures it."""
        base = self.setup.text_path("f16.kld")
        tool = self.tool("llama-perplexity")
        flags = ["-f", self.setup.text, "-c", WINDOW_TOKENS, "--chunks", DEFAULT_WINDOWS]
        flags += ["-t", self.setup.threads, "--kl-divergence-base", base]
        convert_once(base, tool, "-m", self._f16, *flags)
        report = self.setup.text_path(f"{self._label}.txt")
        if not report.exists():
            report.write_text(run(tool, "-m", self.gguf, *flags, "--kl-divergence"))
        return float(re.findall(r"Mean\s+KLD:\s+(\S+)", report.read_text())[0])


@dataclass
class QcompileOnGguf(Qcompile):
    """Our engine on the very file that llama.cpp runs. `precision` is that file's type, such as Q4_K_M."""

    @cached_property
    def artifact(self) -> Path:
        output = self.setup.path(f"from-{self.precision}")
        run(sys.executable, "-m", "qcompile", LlamaCpp(self.setup, self.precision).gguf, "-o", output)
        return output


class IkLlamaCpp(LlamaCpp):
    """ik_llama.cpp, on llama.cpp's file. It repacks the weights as it loads them, which leaves their error as it is."""

    @property
    def name(self) -> str:
        return f"ik_llama.cpp {self.format}"

    @property
    def _bench(self) -> Path:
        return self.setup.ik_llama_cpp / self.build / "bin" / "llama-bench"

    def _phase_flags(self, depth: int) -> dict[str, list[object]]:
        if depth:
            raise NotImplementedError(f"{self.name} times a prefill only from an empty cache")
        return {
            "prefill": ["-rtr", 1, "-p", PROMPT_TOKENS, "-n", 0],
            "decode": ["-rtr", 1, "-p", 0, "-n", 0, "-gp", f"{PROMPT_TOKENS},{NEW_TOKENS}"],
        }


@dataclass
class PythonPeer:
    """OpenVINO GenAI or ONNX Runtime GenAI, which `peer_worker.py` runs in their own environment."""

    setup: Setup
    peer: str

    @property
    def name(self) -> str:
        return {"openvino": "OpenVINO GenAI int4", "onnxruntime": "ONNX Runtime GenAI int4"}[self.peer]

    @cached_property
    def _folder(self) -> Path:
        """The converted model, in its exporter's own default int4 recipe."""
        folder = self.setup.path(self.peer)
        python = self.setup.peer_python
        source = self.setup.source
        if self.peer == "onnxruntime":
            flags = ["-i", source, "-o", folder, "-p", "int4", "-e", "cpu", "-c", self.setup.work / "onnx-cache"]
            return convert_once(folder, python, "-m", "onnxruntime_genai.models.builder", *flags)
        width = json.loads((source / "config.json").read_text())["hidden_size"]
        flags = ["--task", "text-generation-with-past", "--weight-format", "int4", "--ratio", 1]
        flags += ["--group-size", 64 if width % 128 else 128]  # Its groups must divide the width.
        return convert_once(folder, python.with_name("optimum-cli"), "export", "openvino", "-m", source, *flags, folder)

    def _worker(self, *flags: object) -> str:
        script = Path(__file__).with_name("peer_worker.py")
        return run(self.setup.peer_python, script, self.peer, self._folder, self.setup.threads, *flags)

    def size(self) -> int:
        return max(path.stat().st_size for path in self._folder.iterdir())

    def speeds(self, depth: int) -> Speeds:
        if depth:
            raise NotImplementedError(f"{self.name} is only timed from an empty cache")
        output = self._worker("--time", PROMPT_TOKENS, NEW_TOKENS)
        return json.loads(output.splitlines()[-1])

    def divergence(self) -> float:
        windows = self.setup.text_path("windows.npy")
        logits = self.setup.text_path("logits.npy")
        np.save(windows, self.setup.windows)
        self._worker("--logits", windows, logits)
        return self.setup.divergence(np.load(logits))


Contender = Qcompile | LlamaCpp | PythonPeer


def markdown_table(rows: list[list[str]]) -> str:
    headings, *body = rows
    rule = ["---"] * len(headings)
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, rule, *body])
