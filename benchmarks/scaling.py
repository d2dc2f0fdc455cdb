#!/usr/bin/env python3
"""How much faster several ranks train a workload than one, and when their reductions run.

    scaling.py                                     2 ranks on this machine, with one core each
    scaling.py --ranks 4 --workload mlp_train
    mpirun --hostfile hosts scaling.py --job       one job of your own: its step, timeline and link

The ranks together and rank 0 alone train on the same global batch, in turns, so that a slow spell of the
machine falls on both. A step's time is the best of the whole fit() calls over their step count.
"""

import argparse
import os
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

WIDTH = 50  # Of the timeline, in characters.


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def watch_exchanges() -> dict[Any, list[float]]:
    """From now on, keep when each exchange last left, was asked for, and was there."""
    from keras_gpubackend.distribution.exchange import Exchange

    times: dict[Exchange, list[float]] = {}
    start, finish = Exchange.start, Exchange.finish

    def starting(exchange: Exchange, *arrays: Any) -> Any:
        times[exchange] = [time.perf_counter()]
        return start(exchange, *arrays)

    def finishing(exchange: Exchange) -> Any:
        asked, arrays = time.perf_counter(), finish(exchange)
        times[exchange] += [asked, time.perf_counter()]
        return arrays

    Exchange.start, Exchange.finish = starting, finishing
    return times


def timeline_of(step: Callable[[], Any], times: dict[Any, list[float]]) -> dict[str, Any]:
    """Return the step's end, and each exchange's bytes, largest value's bytes and times, in ms."""
    zero = time.perf_counter()
    step()
    end = time.perf_counter()
    exchanges = [
        (x.nbytes, max(piece.nbytes for piece in x.pieces), *((t - zero) * 1e3 for t in moments))
        for x, moments in times.items()
    ]
    return {"end": (end - zero) * 1e3, "exchanges": exchanges}


def measure_link(world: Any) -> dict[str, float]:
    import numpy as np

    def seconds(nbytes: int, repeats: int) -> float:
        array = np.zeros(nbytes // 4, "float32")
        return statistics.median(
            timed(lambda: world.wait(world.start_all_reduce(array))) for _ in range(repeats)
        )

    return {"small_us": seconds(256, 200) * 1e6, "ms_per_mb": seconds(4_000_000, 5) * 1e3 / 4}


def job(args: argparse.Namespace) -> dict[str, Any] | None:
    """Run as one rank. Rank 0 returns the figures."""
    os.environ["KERAS_BACKEND"] = "gpubackend"
    import keras_gpubackend  # noqa: F401, I001 - It must come before Keras.
    import keras
    from keras_gpubackend.src.distribution_lib import active_world

    keras.distribution.initialize()
    keras.distribution.set_distribution(together := keras.distribution.DataParallel())
    build = runpy.run_path(str(Path(__file__).with_name("workloads.py")))[args.workload]
    work, own_model = build(), build().model

    if not (world := active_world()):
        sys.exit("A job needs two ranks or more. Start it with mpirun, or leave out --job.")
    steps = len(work.x) // work.batch_size

    def step_ms(distribution: Any, size: int, takes_part: bool = True) -> float:
        keras.distribution.set_distribution(distribution)
        world.gather("a turn", None)
        model, x, y = (
            work.model if distribution else own_model,
            work.x[: size * steps],
            work.y[: size * steps],
        )
        seconds = timed(lambda: takes_part and model.fit(x, y, size, shuffle=False, verbose=0))
        return max(world.gather("its end", seconds)) * 1e3 / steps

    times = watch_exchanges()
    ways = {
        "alone_ms": (None, work.batch_size, world.rank == 0),
        "apart_ms": (None, work.batch_size // world.size),
        "step_ms": (together, work.batch_size),
    }
    turns = [[step_ms(*way) for way in ways.values()] for _ in range(1 + args.repeats)][1:]
    figures = {name: min(column) for name, column in zip(ways, zip(*turns))}
    figures["median_rate"] = statistics.median(alone / step for alone, _, step in turns)
    batch = work.x[: work.batch_size], work.y[: work.batch_size]
    timelines = [timeline_of(lambda: dict(work.model.train_function(batch)), times) for _ in range(3)]
    figures |= {"ranks": world.size, **min(timelines, key=lambda x: x["end"]), **measure_link(world)}
    return None if world.rank else figures


def show(figures: dict[str, Any]) -> None:
    from keras_gpubackend.distribution.order import SMALL_BYTES

    print(
        f"1 rank: step {figures['alone_ms']:.1f} ms\n"
        f"{figures['ranks']} ranks: step {figures['step_ms']:.1f} ms, "
        f"{figures['alone_ms'] / figures['step_ms']:.2f} times the rate of 1 "
        f"({figures['median_rate']:.2f} in the median turn)"
    )
    exchanges, end = figures["exchanges"], figures["end"]
    buckets = [x for x in exchanges if x[1] > SMALL_BYTES]
    # An exchange starts when the device has computed its values, so the last start marks the last gradient.
    backward_end = max(left for _, _, left, _, _ in exchanges)

    def bar(label: str, mark: str, first: float, last: float) -> None:
        before = round(first / end * WIDTH)
        line = " " * before + mark * max(1, round(last / end * WIDTH) - before)
        print(f"  {label:20} {line:{WIDTH + 1}} {first:6.1f} to {last:6.1f} ms")

    bar("forward and backward", "#", 0, backward_end)
    for nbytes, _, left, _, there in buckets:
        bar(f"reduce {nbytes / 1e3:.0f} kB", "=", left, there)
    bar("optimizer", "#", max(there for *_, there in exchanges), end)
    waited = sum(there - asked for *_, asked, there in exchanges)
    print(
        f"  {len(exchanges) - len(buckets)} small exchanges, "
        f"{sum(x[0] for x in exchanges) / 1e6:.2f} MB in all, {waited:.1f} ms of waiting\n"
        f"  the same rows with no exchanges: step {figures['apart_ms']:.1f} ms\n"
        f"  link: a small reduction takes {figures['small_us']:.0f} us, "
        f"a large one {figures['ms_per_mb']:.2f} ms/MB"
    )


def on_one_core_each(ranks: int, args: argparse.Namespace) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if ranks > len(cores):
        sys.exit(f"{ranks} ranks need a core each, but there are {len(cores)}. Pass a smaller --ranks.")
    program = [sys.executable, __file__, "--job", f"--workload={args.workload}", f"--repeats={args.repeats}"]
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    for core in cores[:ranks]:
        command += ["-n", "1", "taskset", "-c", str(core), *program, ":"]
    environment = os.environ | {"POCL_MAX_PTHREAD_COUNT": "1", "OPENBLAS_NUM_THREADS": "1"}
    sys.exit(subprocess.run(command[:-1], env=environment, check=False).returncode)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--workload", default="resnet20_train", help="a _train function of workloads.py")
    parser.add_argument("--repeats", type=int, default=20, help="turns; default: 20")
    parser.add_argument("--job", action="store_true", help="run as one rank of a job that you launched")
    args = parser.parse_args()
    if not args.job:
        on_one_core_each(args.ranks, args)
    elif figures := job(args):
        show(figures)


if __name__ == "__main__":
    main()
