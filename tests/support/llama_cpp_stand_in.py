"""Stands in for llama-bench and llama-batched-bench. It takes their flags and prints their formats, with set rates."""

import argparse
import json
import sys
from pathlib import Path

DECODE = 200.0
BATCH = 900.0
PREFILL = {512: 5000.0, 2048: 6000.0}
"""By the size of its micro-batch."""


def install(folder):
    folder.mkdir()
    for tool in ("llama-bench", "llama-batched-bench"):
        (folder / tool).write_text(f"#!{sys.executable} -S\n{Path(__file__).read_text()}")
        (folder / tool).chmod(0o755)
    return folder


def numbers(text):
    return [int(each) for each in text.split(",")]


def bench(parser):
    for flag, default in {"-p": 512, "-n": 128, "-d": 0, "-r": 5}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("-ub", type=numbers, default=[512])
    parser.add_argument("-o", choices=["jsonl"], required=True)
    given = parser.parse_args()
    assert not (given.p and given.n), "these would be two tests"
    for size in given.ub:
        rate = DECODE if given.n else PREFILL[size]
        samples = [rate / 2] + [rate] * (given.r - 1)
        build = {"build_commit": "0c1e570", "build_number": 1, "gpu_info": "", "backends": "CPU"}
        sizes = {"n_ubatch": size, "n_prompt": given.p, "n_gen": given.n, "n_depth": given.d}
        print(json.dumps(build | sizes | {"avg_ts": sum(samples) / given.r, "samples_ts": samples}))


def batched_bench(parser):
    for flag in ("-c", "-npp", "-ntg"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("-npl", type=numbers, required=True)
    parser.add_argument("--output-format", choices=["jsonl"], required=True)
    given = parser.parse_args()
    for sequences in given.npl:
        if sequences * (given.npp + given.ntg) <= given.c:  # It skips the others in silence.
            sizes = {"n_kv_max": given.c, "pp": given.npp, "tg": given.ntg, "pl": sequences}
            print(json.dumps(sizes | {"speed_pp": PREFILL[512], "speed_tg": BATCH, "speed": 2 * BATCH}))
    print()


if __name__ == "__main__":
    common = argparse.ArgumentParser()
    common.add_argument("-m", type=argparse.FileType("rb"), required=True)
    common.add_argument("-ngl", type=int, required=True)
    common.add_argument("-fa", choices=["1", "on"], required=True)
    (batched_bench if "batched" in Path(sys.argv[0]).name else bench)(common)
