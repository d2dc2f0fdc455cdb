"""Run random programs on each family of kernels, and compare them with the reference."""

import argparse
import collections
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.fuzz.shrink import shrink
from tests.fuzz.worker import FINDINGS, Worker, is_large


def line(seed, outcome):
    program, verdict, reason, seconds = outcome
    return f"{seed} {verdict} {program.kind} {program.family} {program.guard} {seconds:.2f}s {reason}".strip()


def replay(seed, shrinks):
    with Worker() as worker:
        outcome = worker.run(seed)
        print(outcome.program.source, f"# {line(seed, outcome)}", sep="\n", flush=True)

        def fails(source):
            nonlocal outcome
            other = worker.run(outcome.program._replace(source=source))
            outcome = other if other.verdict == outcome.verdict else outcome
            return outcome is other

        if shrinks and outcome.verdict in FINDINGS:
            source = shrink(outcome.program.source, fails)
            print("\n# Shrunk:", source, f"# {line(seed, outcome)}", sep="\n")
    return outcome.verdict in FINDINGS


def fuzz(seeds, minutes, workers, log):
    deadline, lock, stop = time.monotonic() + 60 * minutes, threading.Lock(), threading.Event()
    verdicts, seconds = collections.Counter(), []

    def work(file):
        with Worker() as worker:
            while not stop.is_set() and time.monotonic() < deadline:
                with lock:
                    seed = next(seeds, None)
                if seed is None:
                    break
                outcome = worker.run(seed)
                with lock:
                    verdicts[outcome.verdict] += 1
                    seconds.append(outcome.core_seconds)
                    print(line(seed, outcome), file=file, flush=True)
                    if outcome.verdict in FINDINGS:
                        print(line(seed, outcome), flush=True)

    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file, ThreadPoolExecutor(workers) as threads:
        try:
            list(threads.map(work, [file] * workers))
        except KeyboardInterrupt:
            print("Finishing the programs that are running.", flush=True)
        finally:
            stop.set()
    counts = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in ("ok", "invalid", *FINDINGS))
    print(f"{len(seconds)} programs in {sum(seconds):.0f} core-seconds: {counts}")
    if found := any(verdicts[verdict] for verdict in FINDINGS):
        print("To see one: python -m tests.fuzz --replay SEED --shrink")
    return found or not verdicts["ok"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, help="how long to run; 10 unless --count is given")
    parser.add_argument("--count", type=int, help="the most programs to run")
    parser.add_argument("--seed", type=int, help="the first seed; by default it comes from the clock")
    parser.add_argument("--large", action="store_true", help="take only the seeds of large programs")
    parser.add_argument("--workers", type=int, default=2, help="the number of processes")
    parser.add_argument("--log", type=Path, default=Path("build/fuzz.log"), help="the file to append to")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one program, and print it")
    parser.add_argument("--shrink", action="store_true", help="with --replay, also shorten it if it fails")
    options = parser.parse_args()
    if options.replay is not None:
        return replay(options.replay, options.shrink)
    first = 1000 * int(time.time()) if options.seed is None else options.seed
    minutes = options.minutes or (float("inf") if options.count else 10)
    seeds = filter(is_large, itertools.count(first)) if options.large else itertools.count(first)
    print(f"Fuzzing from seed {first}, with a line for each program in {options.log}", flush=True)
    return fuzz(itertools.islice(seeds, options.count), minutes, max(options.workers, 1), options.log)


if __name__ == "__main__":
    sys.exit(int(main()))
