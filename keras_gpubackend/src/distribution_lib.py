"""The devices as `keras.distribution` sees them. A model runs on one of them."""

from typing import Any

from keras_gpubackend.runtime import selection


def list_devices(device_type: str | None = None) -> list[str]:
    """Return names for `keras.device`: the GPUs, or if there is none the CPU."""
    kind = (device_type or ("gpu" if _gpus() else "cpu")).lower()
    return {"cpu": ["cpu:0"], "gpu": _gpus()}.get(kind, [])


def get_device_count(device_type: str | None = None) -> int:
    return len(list_devices(device_type))


def num_processes() -> int:
    return 1


def process_id() -> int:
    return 0


def _gpus() -> list[str]:
    return [f"gpu:{index}" for index in range(len(selection.matching("gpu")))]


def _unsupported(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(
        "The gpubackend backend runs a model on one device. Leave keras.distribution unset, and choose the "
        "device with GPUBACKEND_DEVICE or keras.device()."
    )


initialize = distribute_tensor = _to_backend_mesh = _to_backend_layout = _unsupported
