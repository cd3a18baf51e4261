"""One `qcompile bench`: every artifact, and its baseline, on every category. All are checked before any is timed."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qcompile.bench import machine
from qcompile.bench.measure import measure
from qcompile.bench.samples import RESULT_VERSION, Samples, figures, pooled
from qcompile.bench.suite import FinishedResults
from qcompile.bench.workload import BenchmarkPlan, Workload
from qcompile.errors import InputError, require
from qcompile.report import artifact_names
from qcompile.runtime.artifact.manifest import MANIFEST, Manifest, read_language_model
from qcompile.runtime.artifact.paging import pages_for
from qcompile.runtime.devices.placement import Placement, place

Report = dict[str, Any]


def _baseline_packages(baseline: str | None) -> list[str]:
    if not baseline:
        return []
    return ["torch", "transformers", *(["accelerate", "bitsandbytes"] if baseline.endswith("bit") else [])]


@dataclasses.dataclass(frozen=True)
class Session:
    workloads: Mapping[str, Workload]
    """By category. Without a suite there is one, and its name is empty."""
    tag: str | None
    baseline: str | None
    finished: FinishedResults | None

    def run(self, artifacts: Sequence[Path]) -> list[Report]:
        require(_baseline_packages(self.baseline), f"--baseline {self.baseline}")
        manifests = [read_language_model(folder) for folder in artifacts]
        plans = list(map(self._plans, artifacts, manifests))
        names = artifact_names(artifacts)
        baselines: dict[str, Report] = {}
        reports = []
        for name, folder, manifest, (own, placement) in zip(names, artifacts, manifests, plans, strict=True):
            facts = {"artifact": str(folder), "precision": manifest.recipe.precision}
            report = (
                self._report(name, own, placement, None) | facts | {"cpu_level": placement.build.options.cpu or None}
            )
            if self.baseline:
                source = repr((manifest.source, placement.device, [plan.requests for plan in own.values()]))
                if source not in baselines:
                    label = f"{Path(manifest.source.model).name} in transformers, {self.baseline}"
                    baselines[source] = self._report(label, own, placement, self.baseline) | {
                        "precision": self.baseline
                    }
                report["baseline"] = baselines[source]
            reports.append(report)
        return reports

    def _plans(self, folder: Path, manifest: Manifest) -> tuple[dict[str, BenchmarkPlan], Placement]:
        """All categories run on one device."""
        plans = {category: workload.plan(folder, manifest) for category, workload in self.workloads.items()}
        largest = max(plans.values(), key=lambda plan: plan.cache_tokens)
        placement = place(folder, manifest, largest.device, pages_for(largest.cache_tokens))
        if self.baseline and placement.build.options.target == "vulkan":
            raise InputError("transformers does not run on Vulkan. Drop --baseline, or choose another --device")
        return {name: dataclasses.replace(plan, device=placement.device) for name, plan in plans.items()}, placement

    def _report(
        self, name: str, plans: Mapping[str, BenchmarkPlan], placement: Placement, baseline: str | None
    ) -> Report:
        hardware = machine.hardware() | {"gpu": placement.gpu and placement.gpu.model}
        versions = machine.versions(*_baseline_packages(baseline))
        surroundings = {"device": placement.device, "hardware": hardware, "versions": versions}
        samples = {
            category: self._samples(f"{name}: {category}" if category else name, plan, baseline, surroundings)
            for category, plan in plans.items()
        }
        first = next(iter(self.workloads.values()))
        report = {"format_version": RESULT_VERSION, "name": name, "tag": self.tag}
        report |= {"threads": first.threads, "batch": first.batch, "depth": first.depth, "seed": first.seed}
        speculates = not baseline and any(plan.speculates for plan in plans.values())
        report |= {"speculation": speculates, "draft": str(first.draft) if speculates and first.draft else None}
        by_category = {category: figures(each) for category, each in samples.items() if self.finished}
        whole = figures(pooled(list(samples.values())))
        return report | whole | surroundings | ({"categories": by_category} if by_category else {})

    def _samples(self, label: str, plan: BenchmarkPlan, baseline: str | None, surroundings: Report) -> Samples:
        def announced() -> Samples:
            logging.getLogger("qcompile").info("measuring %s ...", label)
            return measure(plan, baseline)

        if not self.finished:
            return announced()
        manifest, plan_here = plan.folder / MANIFEST, dataclasses.replace(plan, folder=plan.folder.resolve())
        draft = plan.draft and (plan.draft / MANIFEST).stat().st_mtime_ns
        identity = (
            plan_here,
            manifest.read_bytes(),
            manifest.stat().st_mtime_ns,
            draft,
            baseline,
            self.tag,
            surroundings,
        )
        return self.finished.get(label, identity, announced)
