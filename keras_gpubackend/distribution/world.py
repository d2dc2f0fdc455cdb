"""The ranks of an MPI job. A call raises rather than hangs if another rank has exited or is out of step."""

import atexit
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

# Where Open MPI's mpirun, MPICH's mpiexec and Slurm's srun say how many processes they started.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
HEADER_BYTES = 128  # `gather` sends this much in its first round, which is usually the only one.
# A wait spins at first, since a sleeping core is slow to wake. Then it sleeps for a fraction of the time
# waited so far, which bounds how late it ends, and frees the core for another rank or a CPU device.
SPIN_SECONDS, SLEEP_FRACTION, LONGEST_SLEEP = 3e-3, 0.02, 2e-3
WORK_SLEEP = 2e-4  # The seconds between calls that make MPI progress while the device computes.


class RankError(RuntimeError):
    """The ranks cannot go on together."""


class Request(NamedTuple):
    handle: Any
    number: int  # All ranks number their collective calls in the same way.
    buffers: Any  # These are held here because MPI does not keep them alive.


def launched_size() -> int:
    """Return the number of processes that a launcher started, without loading MPI."""
    return next((int(os.environ[name]) for name in SIZE_VARIABLES if os.environ.get(name)), 1)


def _load_mpi() -> Any:
    try:
        import mpi4py

        mpi4py.rc.thread_level = "funneled"
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"This job has {launched_size()} processes, which need mpi4py and an MPI library "
            f"({error}). Install them on every machine: pip install 'keras-gpubackend[mpi]', and for example "
            "apt install openmpi-bin."
        ) from None
    if MPI.COMM_WORLD.size != launched_size():
        raise RankError(
            f"The launcher started {launched_size()} processes, but MPI sees {MPI.COMM_WORLD.size}. Use the "
            "mpirun of the MPI library that mpi4py loads, or under Slurm, srun --mpi=pmix."
        )
    return MPI


class World:
    """Creating a `World` joins the job. From then on, an uncaught exception aborts every rank."""

    def __init__(self) -> None:
        _check_thread()
        self._mpi = mpi = _load_mpi()
        self._comm = mpi.COMM_WORLD.Dup()  # A private communicator keeps the user's messages apart from ours.
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self.local_rank: int = self._comm.Split_type(mpi.COMM_TYPE_SHARED).rank
        self._pid, self._calls = os.getpid(), 0
        self._in_flight: dict[int, Request] = {}
        self._exit_messages: list[Any] = []
        self._departed: dict[int, tuple[int, str]] = {}  # By rank: how many calls it made, and why it left.
        self._report, sys.excepthook = sys.excepthook, self._abort
        atexit.register(self._exit)

    def start_all_reduce(self, array: np.ndarray) -> Request:
        """Start an in-place all-reduce: a sum for float32, or a bitwise OR for uint32."""
        op = self._mpi.SUM if array.dtype == np.float32 else self._mpi.BOR
        # Send a copy, because with MPI_IN_PLACE Open MPI sends whole arrays up and down a tree.
        return self._start(self._comm.Iallreduce, array.copy(), array, op)

    def wait(self, request: Request) -> None:
        if request.number in self._in_flight:
            _poll(request.handle.Test, lambda: self._check_others(request.number))
            del self._in_flight[request.number]

    def work_while(self, is_busy: Callable[[], bool]) -> None:
        """MPI moves data only during its calls, so keep calling it for as long as the device computes."""
        handles = [request.handle for request in self._in_flight.values() if request.handle]
        while handles and not self._mpi.Request.Testall(handles) and is_busy():
            time.sleep(WORK_SLEEP)

    def broadcast(self, array: np.ndarray) -> None:
        """Overwrite a row-major array with rank 0's."""
        self.wait(self._start(self._comm.Ibcast, array.reshape(-1).view(np.uint8)))

    def gather(self, topic: str, value: T) -> list[T]:
        """Return each rank's `value`. `topic` names the call, and must be the same on all ranks."""
        data = pickle.dumps((topic, value))
        header = (len(data).to_bytes(8, "little") + data[: HEADER_BYTES - 8]).ljust(HEADER_BYTES)
        headers = np.empty((self.size, HEADER_BYTES), np.uint8)
        self.wait(self._start(self._comm.Iallgather, np.frombuffer(header, np.uint8), headers))
        sizes, parts = headers.view("<i8")[:, 0].tolist(), list(headers[:, 8:])
        if max(sizes) > HEADER_BYTES - 8:
            joined = np.empty(sum(sizes), np.uint8)
            self.wait(self._start(self._comm.Iallgatherv, np.frombuffer(data, np.uint8), (joined, sizes)))
            parts = np.split(joined, np.cumsum(sizes)[:-1])
        topics, values = zip(*(pickle.loads(part.data) for part in parts))
        for rank, other in enumerate(topics):
            if other != topics[0]:
                raise RankError(
                    f"The ranks are out of step: rank 0 is at {topics[0]}, but rank {rank} is at {other}. "
                    "All must make the same calls of fit, evaluate and predict, with one model and data set."
                )
        return list(values)

    def leave(self, reason: str, in_mid_call: bool = False) -> None:
        """Tell the others that this rank makes no more calls, so that they raise and do not wait."""
        if self.rank not in self._departed:
            self._departed[self.rank] = message = (0 if in_mid_call else self._calls, reason)
            others = set(range(self.size)) - {self.rank}
            self._exit_messages = [self._comm.isend(message, rank) for rank in others]

    def _start(self, call: Callable[..., Any], *arguments: Any) -> Request:
        _check_thread()
        if self.rank in self._departed:
            raise RankError(f"Rank {self.rank} {self._departed[self.rank][1]}, so the job cannot go on.")
        self._calls += 1
        request = self._in_flight[self._calls] = Request(call(*arguments), self._calls, arguments)
        return request

    def _listen(self) -> None:
        status = self._mpi.Status()
        while message := self._comm.improbe(status=status):
            self._departed[status.source] = message.recv()

    def _check_others(self, number: int) -> None:
        self._listen()
        for rank, (calls, reason) in self._departed.items():
            if calls < number:
                raise RankError(f"Rank {rank} {reason}, while rank {self.rank} was waiting for it.")

    def _abort(self, *exception: Any) -> None:
        print(f"Rank {self.rank} of {self.size}, on {socket.gethostname()}, failed:", file=sys.stderr)
        self._report(*exception)
        if os.getpid() == self._pid and not self._mpi.Is_finalized():
            sys.stdout.flush()
            sys.stderr.flush()
            self._mpi.COMM_WORLD.Abort(1)

    def _exit(self) -> None:
        if os.getpid() == self._pid and not self._mpi.Is_finalized():
            self.leave("ended its program", in_mid_call=bool(self._in_flight))
            _poll(lambda: len(self._departed) == self.size, self._listen)
            self._mpi.Request.Waitall(self._exit_messages)


def _poll(is_done: Callable[[], bool], check_peers: Callable[[], None]) -> None:
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) > SPIN_SECONDS:
            check_peers()
            time.sleep(min(waited * SLEEP_FRACTION, LONGEST_SLEEP))
        elif hasattr(os, "sched_yield"):
            os.sched_yield()


def _check_thread() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise RankError(
            "Only the main thread may call MPI. Initialize, fit, evaluate and predict from there."
        )
