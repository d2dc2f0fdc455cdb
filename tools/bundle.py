"""Packs what the GPU report needs on a machine without a network into one archive."""

import argparse
import configparser
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tools.report import TREE

NAME = "gpu-bundle"
LIMIT_BYTES = 50 * 2**20
FOLDERS = ("keras_gpubackend", "opencl_kernels", "cuda_kernels", "benchmarks", "examples", "tests", "tools")
FILES = ("setup.cfg", "LICENSE")
ASSUMED = ("numpy", "h5py", "rich", "ml-dtypes", "pytest", "hypothesis", "cuda-bindings", "nvidia-cuda-nvrtc")
KERAS_NEEDS = ("absl-py", "namex", "optree", "packaging", "typing-extensions")  # Besides those in ASSUMED.
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
MAIN = '''"""`python gpu-bundle [STAGE...]` runs the GPU report with the packages and the images in here."""

import os
import sys

here = os.path.dirname(os.path.abspath(__file__))
paths = [here, os.path.join(here, "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
os.environ.update(PYTHONPATH=os.pathsep.join(paths), KERAS_HOME=os.path.join(here, "keras-home"))
os.execv(sys.executable, [sys.executable, "-P", "-m", "tools.gpu_report", *sys.argv[1:]])
'''


def fill(folder: Path, python: str, machine: str, images: Path) -> None:
    for name in FOLDERS:
        shutil.copytree(TREE / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in FILES:
        shutil.copy(TREE / name, folder)
    (folder / "__main__.py").write_text(MAIN)
    shutil.copytree(images, folder / "keras-home/datasets/fashion-mnist")  # Where Keras would download them.

    setup = configparser.ConfigParser()
    setup.read(TREE / "setup.cfg")
    required = setup["options"]["install_requires"].split()
    packages = [*(line for line in required if line.startswith(("keras", "platformdirs"))), *KERAS_NEEDS]
    platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in ("2014", "_2_17", "_2_27", "_2_28")]
    wheels = ["--only-binary=:all:", f"--python-version={python}", *platforms]
    options = [
        "--quiet",
        "--disable-pip-version-check",
        "--no-deps",
        "--no-compile",
        f"--target={folder}/site",
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels, *packages], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"It must have {', '.join(ASSUMED)}.")
    parser.add_argument("--python", default="3.12", help="that machine's version (%(default)s)")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    parser.add_argument("--images", type=Path, default=FASHION_MNIST, help="Fashion-MNIST's four .gz files")
    parser.add_argument("--output", type=Path, default=Path(f"{NAME}.tar.gz"))
    args = parser.parse_args()
    if len(list(args.images.glob("*-ubyte.gz"))) != 4:
        parser.error(f"{args.images} lacks Fashion-MNIST. Name a folder with its four files in --images")
    with tempfile.TemporaryDirectory() as scratch:
        fill(Path(scratch, NAME), args.python, args.machine, args.images)
        with tarfile.open(args.output, "w:gz", compresslevel=6) as archive:
            archive.add(Path(scratch, NAME), NAME)
    size = args.output.stat().st_size
    print(f"{args.output}: {size / 2**20:.1f} MiB. There: tar xf {args.output.name} && python3 {NAME} all")
    if size >= LIMIT_BYTES:
        sys.exit(f"That is above the limit of {LIMIT_BYTES // 2**20} MiB.")


if __name__ == "__main__":
    main()
