"""One `qcompile bench`: every artifact, and its baseline, on every category. All are checked before any is timed."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from qcompile.bench import machine
from qcompile.bench.measure import measure
from qcompile.bench.samples import RESULT_VERSION, Samples, figures, pooled
from qcompile.bench.suite import FinishedResults
from qcompile.bench.workload import BenchmarkPlan, Workload
from qcompile.errors import InputError, require
from qcompile.files import JsonObject
from qcompile.report import artifact_names
from qcompile.runtime.artifact.manifest import MANIFEST, Manifest, read_language_model
from qcompile.runtime.artifact.state_sizes import state_sizes
from qcompile.runtime.devices.placement import Placement, place

Report = JsonObject
"""The result for one artifact or baseline, as `qcompile bench --json` prints it."""


class _PlacedPlans(NamedTuple):
    """One artifact's plan for each category, and the device that they all run on."""

    by_category: dict[str, BenchmarkPlan]
    placement: Placement


def _baseline_packages(baseline: str | None) -> list[str]:
    if not baseline:
        return []
    packages = ["torch", "transformers"]
    if baseline.endswith("bit"):
        packages += ["accelerate", "bitsandbytes"]
    return packages


@dataclasses.dataclass(frozen=True)
class Session:
    """The workloads and options of one `qcompile bench`."""

    workloads: Mapping[str, Workload]
    """The workload of each category. Without a suite there is one, and its name is empty."""
    tag: str | None
    baseline: str | None
    """The precision at which transformers is also timed, if it is."""
    finished: FinishedResults | None
    """The suite's saved results, or None without a suite."""

    def run(self, artifacts: Sequence[Path]) -> list[Report]:
        """Measure each artifact, and return its report. Artifacts of one source model share a baseline's report."""
        require(_baseline_packages(self.baseline), f"--baseline {self.baseline}")
        manifests = [read_language_model(folder) for folder in artifacts]
        all_plans = [self._plans(folder, manifest) for folder, manifest in zip(artifacts, manifests, strict=True)]
        names = artifact_names(artifacts)

        baselines: dict[str, Report] = {}
        reports = []
        for name, folder, manifest, plans in zip(names, artifacts, manifests, all_plans, strict=True):
            report = self._report(name, plans, baseline=None)
            report["artifact"] = str(folder)
            report["precision"] = manifest.recipe.precision
            report["cpu_level"] = plans.placement.build.options.cpu or None
            if self.baseline:
                requests = [plan.requests for plan in plans.by_category.values()]
                baseline_key = repr((manifest.source, plans.placement.device, requests))
                if baseline_key not in baselines:
                    baselines[baseline_key] = self._baseline_report(manifest, plans)
                report["baseline"] = baselines[baseline_key]
            reports.append(report)
        return reports

    def _plans(self, folder: Path, manifest: Manifest) -> _PlacedPlans:
        """Plan every category for one artifact, on a device that has room for the largest."""
        plans = {category: workload.plan(folder, manifest) for category, workload in self.workloads.items()}
        largest = max(plans.values(), key=lambda plan: plan.cache_tokens)
        sizes = state_sizes(manifest, largest.context, largest.cache_tokens)
        placement = place(folder, manifest, largest.device, sizes)
        if self.baseline and placement.build.options.target == "vulkan":
            raise InputError("transformers does not run on Vulkan. Drop --baseline, or choose another --device")
        placed = {category: dataclasses.replace(plan, device=placement.device) for category, plan in plans.items()}
        return _PlacedPlans(by_category=placed, placement=placement)

    def _baseline_report(self, manifest: Manifest, plans: _PlacedPlans) -> Report:
        name = f"{Path(manifest.source.model).name} in transformers, {self.baseline}"
        report = self._report(name, plans, baseline=self.baseline)
        report["precision"] = self.baseline
        return report

    def _report(self, name: str, plans: _PlacedPlans, baseline: str | None) -> Report:
        """Measure every category, and report the figures with the conditions that they were measured in."""
        gpu = plans.placement.gpu
        environment = {
            "device": plans.placement.device,
            "hardware": machine.hardware() | {"gpu": gpu.model if gpu else None},
            "versions": machine.versions(*_baseline_packages(baseline)),
        }
        samples = {}
        for category, plan in plans.by_category.items():
            label = f"{name}: {category}" if category else name
            samples[category] = self._samples(label, plan, baseline, environment)

        workload = next(iter(self.workloads.values()))  # The categories agree on all that is read from it here.
        speculates = not baseline and any(plan.speculates for plan in plans.by_category.values())
        report = {
            "format_version": RESULT_VERSION,
            "name": name,
            "tag": self.tag,
            "threads": workload.threads,
            "batch": workload.batch,
            "depth": workload.depth,
            "seed": workload.seed,
            "speculation": speculates,
            "draft": str(workload.draft) if speculates and workload.draft else None,
            **figures(pooled(list(samples.values()))),
            **environment,
        }
        if self.finished:
            report["categories"] = {category: figures(measured) for category, measured in samples.items()}
        return report

    def _samples(self, label: str, plan: BenchmarkPlan, baseline: str | None, environment: JsonObject) -> Samples:
        """Measure one plan, unless the suite has saved a result from the same inputs."""

        def announce_and_measure() -> Samples:
            logging.getLogger("qcompile").info("measuring %s ...", label)
            return measure(plan, baseline)

        if not self.finished:
            return announce_and_measure()
        manifest_path = plan.folder / MANIFEST
        draft_modified_ns = (plan.draft / MANIFEST).stat().st_mtime_ns if plan.draft else None
        identity = (
            dataclasses.replace(plan, folder=plan.folder.resolve()),
            manifest_path.read_bytes(),
            manifest_path.stat().st_mtime_ns,
            draft_modified_ns,
            baseline,
            self.tag,
            environment,
        )
        return self.finished.get(label, identity, announce_and_measure)
