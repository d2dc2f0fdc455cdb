"""The GPUBACKEND_* environment variables."""

import os


def strict() -> bool:
    return os.environ.get("GPUBACKEND_STRICT") == "1"


def sync() -> bool:
    return os.environ.get("GPUBACKEND_SYNC") == "1"
