"""What is timed, and the goals that it is held to."""

from dataclasses import dataclass, replace

# The names of the two shapes.
LARGE = "llama-7b"
SMALL = "smollm2-1.7b"

# The engines. The first two are ours.
CUDA = "cuda"
VULKAN = "vulkan"
LLAMA_CPP = "llama.cpp"

DECODE_STEPS = 128
REPEATS = 3
"""The number of timings of a workload in one round. Their median counts."""


class MeasurementError(Exception):
    """One measurement failed. The others go on."""


@dataclass(frozen=True)
class Workload:
    shape: str
    prompt_tokens: int
    decode_steps: int = 0
    """The number of steps to time. With none, the prefill is timed instead."""
    sequences: int = 1
    uses_top_p: bool = False

    def __str__(self) -> str:
        if not self.decode_steps:
            return f"{self.shape}: prefill of {self.prompt_tokens}"
        if self.sequences > 1:
            what = f"{self.sequences} sequences"
        elif self.uses_top_p:
            what = "top-p"
        else:
            what = "decode"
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
    """The lowest result that meets the goal: a ratio to the baseline, or tokens a second if there is none."""
    baseline: Measurement | None = None
    baseline_name: str = ""


def goals_by_row(shorten: int = 1) -> dict[str, list[Goal]]:
    """Return the goals of each row of the report, with every length divided by `shorten`."""

    def length(tokens: int) -> int:
        return max(2, tokens // shorten)

    def against_llama_cpp(workload: Workload, least: float) -> Goal:
        ours = Measurement(CUDA, workload)
        theirs = Measurement(LLAMA_CPP, workload)
        return Goal(ours, least=least, baseline=theirs, baseline_name=LLAMA_CPP)

    decode = Workload(LARGE, prompt_tokens=length(256), decode_steps=length(DECODE_STEPS))
    deep = replace(decode, prompt_tokens=length(2000))
    top_p = replace(decode, uses_top_p=True)
    batch_of_8 = replace(decode, sequences=8)
    greedy = Measurement(CUDA, decode)
    return {
        "decode": [Goal(greedy, least=430), against_llama_cpp(decode, least=1.3)],
        "deep": [against_llama_cpp(deep, least=1.2)],
        "small": [against_llama_cpp(replace(decode, shape=SMALL), least=1.2)],
        "top-p": [Goal(Measurement(CUDA, top_p), least=0.95, baseline=greedy, baseline_name="our greedy")],
        "prefill-512": [against_llama_cpp(Workload(LARGE, prompt_tokens=length(512)), least=1.3)],
        "prefill-2048": [against_llama_cpp(Workload(LARGE, prompt_tokens=length(2048)), least=1.3)],
        "batch-8": [
            against_llama_cpp(batch_of_8, least=1.4),
            Goal(Measurement(CUDA, batch_of_8), least=5, baseline=greedy, baseline_name="our one sequence"),
        ],
        "batch-32": [against_llama_cpp(replace(decode, sequences=32), least=1.4)],
        "vulkan": [Goal(Measurement(VULKAN, decode), least=0.6, baseline=greedy, baseline_name="our CUDA")],
    }
