"""What `keras.distribution` asks of a backend. A launcher starts one process for each device."""

import os
from typing import Any

from keras.src.backend.common import global_state

from keras_gpubackend.distribution.world import World, launched_size
from keras_gpubackend.runtime import ranking, selection, settings

_world: World | None = None


def initialize(
    job_addresses: Any = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Join the launcher's job, if there is one. MPI knows the addresses, so this only checks them."""
    global _world
    if _world is None and launched_size() > 1:
        _world = World()
        _take_device(_world.local_rank)
    size, rank = (_world.size, _world.rank) if _world else (1, 0)
    if num_processes not in (None, size) or process_id not in (None, rank):
        raise ValueError(
            f"initialize() got num_processes={num_processes} and process_id={process_id}, but this is "
            f"process {rank} of {size}. Leave the arguments out, and start the processes with mpirun or srun."
        )


def num_processes() -> int:
    initialize()  # Otherwise a script that never calls this would train a separate model in each process.
    return _world.size if _world else 1


def process_id() -> int:
    initialize()
    return _world.rank if _world else 0


def list_devices(device_type: str | None = None) -> list[str]:
    """Return names for `keras.device`: the GPUs, or else the CPU. In a job there is one for each rank."""
    if _world:
        return [f"{(device_type or 'rank').lower()}:{rank}" for rank in range(_world.size)]
    gpus = [f"gpu:{index}" for index in range(len(selection.matching("gpu")))]
    kind = (device_type or ("gpu" if gpus else "cpu")).lower()
    return {"cpu": ["cpu:0"], "gpu": gpus}.get(kind, [])


def get_device_count(device_type: str | None = None) -> int:
    return len(list_devices(device_type))


def active_world() -> World | None:
    """Return the ranks that share this thread's steps, if a distribution is set and there are several."""
    return _world if _world and global_state.get_global_attribute("distribution") else None


def activate_dtensor_promotion() -> None:
    """Keras calls this when it has set any distribution but `DataParallel`."""
    global_state.set_global_attribute("distribution", None)
    _refuse_layouts()


def _refuse_layouts(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(
        "The gpubackend backend keeps a whole model on each device, so it has no ModelParallel and no tensor "
        "layouts. Use keras.distribution.DataParallel(), and start one process for each device with mpirun."
    )


distribute_tensor = _to_backend_mesh = _to_backend_layout = _refuse_layouts


def _take_device(local_rank: int) -> None:
    """Assign a machine's GPUs, or the devices that match GPUBACKEND_DEVICE, to its ranks round-robin."""
    name = settings.device()
    if name in selection.DEFAULT:
        devices = [found for found in selection.list_devices() if found.driver.is_gpu]
    else:
        devices = [] if name == selection.REFERENCE else selection.matching(name)
    if len(devices := ranking.distinct(devices)) > 1:
        os.environ["GPUBACKEND_DEVICE"] = devices[local_rank % len(devices)].label
