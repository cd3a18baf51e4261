"""Runs an artifact's source model in transformers, on the same device, with the same prompts and sampler."""

import time
from collections.abc import Sequence

import torch
import transformers

from qcompile.bench.workload import BenchmarkPlan
from qcompile.compiler.sources.model_classes import auto_class
from qcompile.compiler.sources.model_source import HubGguf, LocalGguf, locate
from qcompile.errors import InputError, ModelError
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.jobs import Generation

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
"""The float baselines. The others, `8bit` and `4bit`, are quantized by bitsandbytes."""
_PADDING = -1


class Baseline:
    """The `measure.Subject` that runs the source model in transformers, at `precision`."""

    device_memory_bytes: int | None = None

    def __init__(self, plan: BenchmarkPlan, precision: str) -> None:
        manifest = read_manifest(plan.folder)
        self.jobs = JobMaker(plan.folder, manifest, plan.context)
        source = locate(manifest.source.model, manifest.source.revision)
        if isinstance(source, LocalGguf | HubGguf):
            raise InputError("--baseline times a checkpoint in transformers, and this artifact is from GGUF. Drop it")
        folder = source.fetch()
        self.size_bytes = sum(shard.stat().st_size for shard in source.fetch_shards(folder))

        self._device = torch.device(plan.device or "cpu")
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise InputError("this torch has no CUDA. Install its CUDA build, or use --device cpu")
        options: dict[str, object] = {"dtype": _DTYPES.get(precision, torch.bfloat16), "trust_remote_code": False}
        if precision not in _DTYPES:
            quantization = transformers.BitsAndBytesConfig(**{f"load_in_{precision}": True})
            options |= {"quantization_config": quantization, "device_map": self._device}

        torch.set_num_threads(plan.threads)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

        start = time.perf_counter()
        try:
            builder = auto_class(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
            self._model = (builder or transformers.AutoModelForCausalLM).from_pretrained(folder, **options)
            if precision in _DTYPES:
                self._model.to(self._device)
        except Exception as error:  # Each backend of transformers has errors of its own.
            cause = str(error).strip().partition("\n")[0][:200]
            raise ModelError(
                f"transformers cannot load {folder} at {precision} ({cause}). Try another --baseline"
            ) from error
        self.load_s = time.perf_counter() - start

    def begin(self, jobs: Sequence[Generation]) -> None:
        self._cache = None
        self._mask = torch.zeros(len(jobs), 0, dtype=torch.long, device=self._device)

    @torch.inference_mode()
    def feed(self, jobs: Sequence[Generation]) -> None:
        """Run one forward pass. transformers wants a rectangle, so shorter and finished sequences are left-padded."""
        new_tokens = [[] if job.done else job.tokens[job.cached : job.horizon] for job in jobs]
        width = max(len(row) for row in new_tokens)
        padded = [[_PADDING] * (width - len(row)) + row for row in new_tokens]
        tokens = torch.tensor(padded, device=self._device)
        self._mask = torch.cat([self._mask, tokens != _PADDING], dim=1)
        positions = (self._mask.cumsum(1) - 1).clamp_min(0)
        output = self._model(
            input_ids=tokens.clamp_min(0),
            attention_mask=self._mask,
            position_ids=positions[:, -width:],
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.cache
        batch_logits = output.logits.float().cpu().numpy()
        for job, fed, logits in zip(jobs, new_tokens, batch_logits, strict=True):
            job.cached += len(fed)
            if fed and job.cached == len(job.tokens):
                job.receive(logits)

    def decode(self, jobs: Sequence[Generation]) -> None:
        self.feed(jobs)

    def bytes_read(self, lengths: Sequence[int]) -> int:
        return 0
