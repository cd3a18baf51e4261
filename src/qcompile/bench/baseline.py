"""An artifact's source model in transformers, on the same device, with the same prompts and the same sampler."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from qcompile.bench.workload import BenchmarkPlan
from qcompile.compiler.sources.model_source import locate
from qcompile.errors import InputError, ModelError
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.jobs import Generation

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Baseline:
    device_memory_bytes: int | None = None

    def __init__(self, plan: BenchmarkPlan, precision: str) -> None:
        manifest = read_manifest(plan.folder)
        self.jobs = JobMaker(plan.folder, manifest, plan.context)
        source = locate(manifest.source.model, manifest.source.revision)
        folder = source.fetch()
        self.size_bytes = sum(shard.stat().st_size for shard in source.fetch_shards(folder))
        self._device = torch.device(plan.device or "cpu")
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise InputError("this torch has no CUDA. Install its CUDA build, or use --device cpu")
        options: dict[str, Any] = {"dtype": _DTYPES.get(precision, torch.bfloat16), "trust_remote_code": False}
        if precision not in _DTYPES:
            quantization = transformers.BitsAndBytesConfig(**{f"load_in_{precision}": True})
            options |= {"quantization_config": quantization, "device_map": self._device}
        torch.set_num_threads(plan.threads)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        start = time.perf_counter()
        try:
            self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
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
        """transformers wants a rectangle, so shorter and finished sequences are padded on the left."""
        fresh = [[] if job.done else job.tokens[job.cached : job.horizon] for job in jobs]
        width = max(map(len, fresh))
        tokens = torch.tensor([[-1] * (width - len(each)) + each for each in fresh], device=self._device)
        self._mask = torch.cat([self._mask, tokens >= 0], dim=1)
        output = self._model(
            input_ids=tokens.clamp_min(0),
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp_min(0)[:, -width:],
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.cache
        for job, fed, logits in zip(jobs, fresh, output.logits.float().cpu().numpy(), strict=True):
            job.cached += len(fed)
            if fed and job.cached == len(job.tokens):
                job.receive(logits)

    def decode(self, jobs: Sequence[Generation]) -> None:
        self.feed(jobs)

    def bytes_read(self, lengths: Sequence[int]) -> int:
        return 0
