"""What is timed, and the goals that it is held to."""

from dataclasses import dataclass, replace

LARGE, SMALL = "llama-7b", "smollm2-1.7b"
"""The names of the two shapes."""
CUDA, VULKAN, LLAMA_CPP = "cuda", "vulkan", "llama.cpp"
"""The engines. The first two are ours."""

DECODE_STEPS = 128
REPEATS = 3
"""In one round. Their median counts."""


class MeasurementError(Exception):
    """One measurement failed. The others go on."""


@dataclass(frozen=True)
class Workload:
    shape: str
    prompt_tokens: int
    decode_steps: int = 0
    """If there are none, the prompt is what is timed."""
    sequences: int = 1
    uses_top_p: bool = False

    def __str__(self) -> str:
        if not self.decode_steps:
            return f"{self.shape}: prefill of {self.prompt_tokens}"
        what = f"{self.sequences} sequences" if self.sequences > 1 else "top-p" if self.uses_top_p else "decode"
        return f"{self.shape}: {what}, {self.prompt_tokens} deep"


@dataclass(frozen=True)
class Measurement:
    engine: str
    workload: Workload

    def __str__(self) -> str:
        return f"{self.workload} on {self.engine}"


@dataclass(frozen=True)
class Goal:
    subject: Measurement
    least: float
    """A ratio to the baseline, or tokens a second if there is none."""
    baseline: Measurement | None = None
    baseline_name: str = ""


def goals_by_row(shorten: int = 1) -> dict[str, list[Goal]]:
    """Every length is divided by `shorten`."""

    def length(tokens: int) -> int:
        return max(2, tokens // shorten)

    def against_llama_cpp(workload: Workload, least: float) -> Goal:
        return Goal(Measurement(CUDA, workload), least, Measurement(LLAMA_CPP, workload), LLAMA_CPP)

    decode = Workload(LARGE, length(256), length(DECODE_STEPS))
    greedy = Measurement(CUDA, decode)
    eight = replace(decode, sequences=8)
    return {
        "decode": [Goal(greedy, 430), against_llama_cpp(decode, 1.3)],
        "deep": [against_llama_cpp(replace(decode, prompt_tokens=length(2000)), 1.2)],
        "small": [against_llama_cpp(replace(decode, shape=SMALL), 1.2)],
        "top-p": [Goal(Measurement(CUDA, replace(decode, uses_top_p=True)), 0.95, greedy, "our greedy")],
        "prefill-512": [against_llama_cpp(Workload(LARGE, length(512)), 1.3)],
        "prefill-2048": [against_llama_cpp(Workload(LARGE, length(2048)), 1.3)],
        "batch-8": [against_llama_cpp(eight, 1.4), Goal(Measurement(CUDA, eight), 5, greedy, "our one sequence")],
        "batch-32": [against_llama_cpp(replace(decode, sequences=32), 1.4)],
        "vulkan": [Goal(Measurement(VULKAN, decode), 0.6, greedy, "our CUDA")],
    }
