"""Tests and times one device in stages, the most telling first, and writes one file as it goes.

Every step is a process of its own, with a share of its stage's time, so that one failure hides no other.
With no stage named, those marked * share ten minutes.
"""

import argparse
import os
import platform
import shutil
import sys
import time
from pathlib import Path

from keras_gpubackend import __version__
from tools.device import NO_GPU
from tools.report import FAILED, GRACE_SECONDS, PASSED, UNFINISHED, Report, Step

STAGE_SECONDS = 450
DEFAULT_MINUTES = 10
CRASHES = (
    "mnist_on_a_board",
    "broadcast_after_transposed_conv",
    "binary_product",
    "empty_batch",
    "filter_as_large_as_the_image",
)
KERNEL_TESTS = "tests/kernels/test_kernels.py"
LARGE = ("--suite", "benchmarks/gpu_workloads.py")

# Each prints a peer's version and whether it can use a GPU: one that cannot is an unfair opponent.
PEERS = {
    "jax": "import jax as m; gpu = m.default_backend() != 'cpu'",
    "torch": "import torch as m; gpu = m.cuda.is_available() or m.backends.mps.is_available()",
    "tensorflow": "import tensorflow as m; gpu = m.config.list_physical_devices('GPU')",
}


class Stages:
    """One method for each stage. Its docstring is its help."""

    def __init__(self, report: Report, small: bool, pythons: list[str]) -> None:
        self.report, self.small, self.pythons = report, small, pythons
        self._peers: list[str] | None = None

    def self_test(self) -> None:
        """doctor, the five crashes, and float16 and bfloat16 matmuls"""
        size = ["--small"] * self.small
        steps = {
            "doctor": ["-m", "keras_gpubackend", "doctor"],
            **{name: ["tests/cases/crashes.py", *size, name] for name in CRASHES},
            "halves": ["-m", "tools.halves"],
        }
        for index, (title, arguments) in enumerate(steps.items()):
            self._python(title, 1 / min(3, len(steps) - index), *arguments)

    def demo(self) -> None:
        """the demo's model has the reference's losses, and then reaches 0.88"""
        self._python("losses", 1 if self.small else 1 / 2, "-m", "tools.demo", "losses")
        if self.small:
            self.report.skip("accuracy", "too long for a simulator")
        else:
            self._python("accuracy", 1, "-m", "tools.demo", "accuracy")

    def kernels(self) -> None:
        """the kernel tests, and random graphs"""
        self.report.pytest("kernel tests", 2 / 3, KERNEL_TESTS)
        self.report.pytest("random graphs", 1, "tests/compiler/test_random_graphs.py")

    def sanitizer(self) -> None:
        """the kernel tests under compute-sanitizer, each value in a buffer of its exact size"""
        toolkits = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
        folders = [*os.get_exec_path(), *(f"{root}/bin" for root in toolkits if root)]
        program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
        for tool, share in ("memcheck", 1 / 2), ("racecheck", 1):
            if not program or not os.environ["GPUBACKEND_DEVICE"].startswith("cuda"):
                self.report.skip(tool, "it needs CUDA and compute-sanitizer")
                continue
            # Calls may fail by design: cuda-bindings asks for entry points that a driver may lack.
            options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            self.report.pytest(tool, share, KERNEL_TESTS, under=[program, *options])

    def mobilenet(self) -> None:
        """MobileNet v1 on one image, as a share of the device's measured peak"""
        if self.small:
            self.report.skip("times", "too long for a simulator")
        else:
            self._python("times", 1, "-m", "tools.mobilenet")

    def benchmark(self) -> None:
        """the seven workloads, compared with JAX, PyTorch and TensorFlow"""
        self._compare(1 / 4, *(["--only", "mlp_train", "--steps", "1"] if self.small else []))

    def workloads(self) -> None:
        """an LSTM, a recommender and a small convnet at a large card's sizes, likewise"""
        self._compare(1 / 4, *LARGE, "--only", "small_convnet_train", "recommender_train", "lstm512_train")

    def resnet50(self) -> None:
        """training ResNet-50 in bfloat16, likewise"""
        self._compare_large("resnet50_train")

    def gpt2(self) -> None:
        """training GPT-2 small in bfloat16, likewise"""
        self._compare_large("gpt2_train")

    def _python(self, title: str, share: float, *arguments: str) -> Step:
        return self.report.run(title, share, [sys.executable, *arguments])

    def _compare_large(self, name: str) -> None:
        if self.small:
            self.report.skip("times", "too long for a simulator")
        else:
            self._compare(2 / 3, *LARGE, "--only", name)

    def _compare(self, share_of_one: float, *arguments: str) -> None:
        if self._peers is None:
            self._peers = [peer for name in PEERS for peer in self._find_peer(name)]
        timeout = ["--timeout", str(max(1, int(share_of_one * self.report.seconds_left())))]
        self._python("times", 1, "benchmarks/compare.py", "gpubackend", *self._peers, *timeout, *arguments)

    def _find_peer(self, name: str) -> list[str]:
        """Return compare.py's argument for a peer, if it is installed beside Keras."""
        script = (
            f"import importlib.metadata as i; keras = i.version('keras'); {PEERS[name]}; "
            f"print('found', m.__version__, 'with Keras', keras, 'on a GPU' if gpu else 'on the CPU')"
        )
        note = "not found"
        for python in self.pythons:
            found = self.report.probe([python, "-c", script], min(60, self.report.seconds_left() / 4))
            if found.outcome == PASSED:
                note = next(line for line in found.output.splitlines() if line.startswith("found "))
                self.report.header.append(f"peer {name}: {note}")
                return [f"{name}={python}"]
            if found.outcome == UNFINISHED:
                note = "left out: it did not start in time"
        self.report.header.append(f"peer {name}: {note}")
        return []


STAGES = {name.replace("_", "-"): stage for name, stage in vars(Stages).items() if name[0] != "_"}
# With their shares of the time.
DEFAULT = {"self-test": 2, "demo": 1, "kernels": 2, "mobilenet": 1, "benchmark": 3}


def parse(argv: list[str] | None) -> argparse.Namespace:
    lines = [f"  {name:10}{'*' if name in DEFAULT else ' '} {each.__doc__}" for name, each in STAGES.items()]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["stages:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="names from below, or all")
    parser.add_argument("--minutes", type=float, help="for the whole run; by default 7.5 a named stage")
    parser.add_argument("--output", type=Path, help="gpu-report.txt, with any stages named in its name")
    parser.add_argument("--peers", default="python3", help="another Python in which to look for peers")
    parser.add_argument("--small", action="store_true", help="use sizes that a simulator can run")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.stages if name not in (*STAGES, "all")]:
        parser.error(f"there is no stage {unknown[0]!r}. Use {', '.join(STAGES)} or all")
    args.output = args.output or Path("-".join(["gpu-report", *args.stages]) + ".txt")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    shares = dict.fromkeys(STAGES if "all" in args.stages else args.stages, 1) or dict(DEFAULT)
    usual = STAGE_SECONDS * len(shares) if args.stages else 60 * DEFAULT_MINUTES
    end = time.monotonic() + (usual if args.minutes is None else 60 * args.minutes) - 2 * GRACE_SECONDS
    header = [
        f"keras-gpubackend {__version__}, Python {platform.python_version()}, {platform.platform()}",
        time.strftime("%Y-%m-%d"),
        *(f"{name}={value}" for name, value in os.environ.items() if name.startswith("GPUBACKEND_")),
    ]
    os.environ.update(KERAS_BACKEND="gpubackend", KERAS_ALLOW_UNOFFICIAL_BACKEND="1", PYTHONUNBUFFERED="1")
    if args.small:
        header.append("Sizes are cut down for a simulator.")
        os.environ["SHRINK"] = "64"
    report = Report(args.output, header)
    pythons = dict.fromkeys([sys.executable, *filter(None, [shutil.which(args.peers)])])
    stages = Stages(report, args.small, list(pythons))

    report.begin("device", min(end - time.monotonic(), 60 * (args.minutes or DEFAULT_MINUTES) / 5))
    device = report.run("choice", 1 / 2, [sys.executable, "-m", "tools.device"])
    header += [line for line in device.output.splitlines() if line.startswith(("device:", NO_GPU))]
    if "device: reference" in device.output and not os.environ.get("GPUBACKEND_DEVICE"):
        device.outcome = FAILED  # No driver works, and an hour of NumPy would not say why.
    if device.outcome == PASSED:
        # Or the kernel tests would run on every device.
        os.environ["GPUBACKEND_DEVICE"] = device.output.split("device: ")[-1].split()[0]
        for name in list(shares):
            seconds = (end - time.monotonic()) * shares[name] / sum(shares.values())
            report.begin(name, seconds if args.minutes else min(seconds, STAGE_SECONDS))
            STAGES[name](stages)
            del shares[name]
    else:
        report.run("doctor", 1, [sys.executable, "-m", "keras_gpubackend", "doctor"])
    print(f"\n{report.write()}\n\nThe report is in {args.output}.")
    return int(not report.has_passed())


if __name__ == "__main__":
    sys.exit(main())
