"""A batch job's tokens a second on two Ray workers of one core each, against one."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import click

import qcompile
from paired_rounds import in_turn, ratios, speed_up_cell
from ray_cluster import local_cluster

NEW_TOKENS = 48


def tokens_per_second(artifact: Path, prompts: Path, address: str, replicas: int) -> float:
    """Run the command, and time all of it: joining the cluster and loading the model too."""
    options = ["--prompts", prompts, "-n", NEW_TOKENS, "--ray", address, "--replicas", replicas, "--threads", 1]
    start = time.perf_counter()
    command = [sys.executable, "-m", "qcompile", "run", artifact, *map(str, options)]
    lines = subprocess.run(command, check=True, capture_output=True).stdout.splitlines()
    return sum(len(json.loads(line)["tokens"]) for line in lines) / (time.perf_counter() - start)


@click.command(help=__doc__)
@click.option("--model", default="smollm2-135m", show_default=True)
@click.option("--prompts", "count", default=1024, show_default=True)
@click.option("--rounds", default=5, show_default=True)
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
def main(model: str, count: int, rounds: int, work: Path) -> None:
    artifact = qcompile.compile(model, output=work / f"{Path(model).name}-int4-host")
    rates = {1: [], 2: []}
    with tempfile.TemporaryDirectory() as folder, local_cluster(workers=2) as cluster:
        prompts = Path(folder, "prompts.jsonl")
        records = ({"text": f"Tell me about the year {1500 + number}.", "ignore_eos": True} for number in range(count))
        prompts.write_text("\n".join(map(json.dumps, records)))
        for round_index in range(rounds):
            for replicas in in_turn(rates, round_index):
                rates[replicas].append(tokens_per_second(artifact, prompts, cluster.address, replicas))
            click.echo(rates, err=True)
    speed_up = speed_up_cell(ratios(rates[2], rates[1]))
    click.echo(f"one worker {median(rates[1]):.0f} tokens/s, two {median(rates[2]):.0f}: {speed_up}")


if __name__ == "__main__":
    main()
