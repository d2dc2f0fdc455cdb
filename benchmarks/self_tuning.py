"""How near to its usual speed fit() comes by itself from bad default tiles, and whether a bit changes.

    KERAS_BACKEND=gpubackend python benchmarks/self_tuning.py [WORKLOAD ...] [--seconds 240] [--share 0.05]

A model with bad tiles trains for `--seconds` and tunes itself. A second one trains for as many epochs with
those tiles and no tuning, and must end with the same weights. Then both are timed in turn with a third, which
has the usual tiles. Your own tuning.json is neither read nor written. A larger `--share` ends sooner.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import gpu_workloads
import keras
import workloads

from keras_gpubackend.engine import autotuner, tuning_file
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.target import Target

BAD_CHOICES = {
    "cpu": {"vectors": 1, "widest": 16},
    "mobile": {"rows": 1, "vectors": 1, "band": 1},
    "desktop": {"height": 16, "span": 64},
}
ROUNDS = 7


def bad_tiles():
    usual = Target.gemm

    def gemm(target, format):
        skeleton = usual(target, format)
        return skeleton._replace(schedule=functools.partial(schedule, skeleton))

    def schedule(skeleton, profile, product):
        bad = skeleton.schedule(profile, product, **BAD_CHOICES[profile.family])
        return (
            bad._replace(tiling=bad.tiling._replace(thread_m=2, block_m=8))
            if profile.family == "cpu"
            else bad
        )

    return mock.patch.object(Target, "gemm", gemm)


class Run:
    """A model that trains from a fixed seed, with a tuning file of its own."""

    def __init__(self, name, file, is_bad):
        keras.utils.set_random_seed(0)
        self.workload = (getattr(workloads, name, None) or getattr(gpu_workloads, name))()
        self.file, self.is_bad = file, is_bad

    def epoch(self, tunes=False):
        """Train for an epoch, and return its seconds."""
        work, start = self.workload, time.perf_counter()
        with (
            mock.patch.object(tuning_file, "path", lambda: self.file),
            mock.patch.dict(os.environ, GPUBACKEND_TUNE=str(int(tunes))),
            bad_tiles() if self.is_bad else contextlib.nullcontext(),
        ):
            work.model.fit(work.x, work.y, batch_size=work.batch_size, shuffle=False, verbose=0)
        return time.perf_counter() - start

    def bits(self):
        return [weight.tobytes() for weight in self.workload.model.get_weights()]


def demonstrate(name, seconds, folder):
    tuned = Run(name, folder / "tuned.json", is_bad=True)
    tuned.epoch()
    budget = autotuner.budget = autotuner.Budget()
    epochs, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        tuned.epoch(tunes=True)
        epochs += 1
    untuned = Run(name, folder / "none.json", is_bad=True)
    for _ in range(1 + epochs):
        untuned.epoch()
    is_same = tuned.bits() == untuned.bits()
    usual = Run(name, folder / "none.json", is_bad=False)
    usual.epoch()
    rounds = [[run.epoch() for run in (usual, untuned, tuned)] for _ in range(ROUNDS)]
    before, after = (statistics.median(times[i] / times[0] for times in rounds) for i in (1, 2))
    with mock.patch.object(tuning_file, "path", lambda: tuned.file):
        found = tuning_file.read().kernels.values()
    print(
        f"{name}: {before:.2f} times the usual time with bad tiles, and {after:.2f} after {elapsed:.0f} s. "
        f"Tuning took {budget.spent / elapsed:.1%} of that, tried {sum(x.tried for x in found)} tilings and "
        f"changed {sum(x.won > 0 for x in found)} kernels. Same bits: {is_same}.",
        flush=True,
    )
    return is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=["convnet_train", "transformer_train"])
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--share", type=float, default=autotuner.SHARE)
    arguments = parser.parse_args()
    autotuner.SHARE = arguments.share
    print(current_device())
    with tempfile.TemporaryDirectory() as folder:
        same = [demonstrate(name, arguments.seconds, Path(folder, name)) for name in arguments.names]
    return int(not all(same))


if __name__ == "__main__":
    sys.exit(main())
