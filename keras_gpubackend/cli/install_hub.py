"""Install KerasHub into this environment, without TensorFlow."""

import argparse
import subprocess
import sys

# KerasHub requires tensorflow-text, which it can do without. An extra of ours could not leave that out.
KERAS_HUB = "keras-hub~=0.32.0"
NEEDS = ("grain", "huggingface_hub", "regex", "safetensors", "sentencepiece", "tokenizers<1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none. pip takes its options from its own variables and files."""


def run(arguments: argparse.Namespace) -> int:
    pip = [sys.executable, "-m", "pip", "install", "--no-warn-conflicts"]
    return subprocess.call([*pip, *NEEDS]) or subprocess.call([*pip, "--no-deps", KERAS_HUB])
