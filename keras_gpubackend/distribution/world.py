"""The processes of an MPI job. No call here waits for a rank that has gone, or is at another call."""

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
NOTE_BYTES = 128  # What `gather` sends in its first round, which is mostly the only one.
# A wait spins at first, since a core that sleeps is slow to wake. Then it sleeps for a share of the time so
# far: it ends that much late at most, and leaves the core to a rank or a CPU device that shares it.
SPIN_SECONDS, SLEEP_SHARE, LONGEST_SLEEP = 3e-3, 0.02, 2e-3
WORK_SLEEP = 2e-4  # Between two pushes of the reductions while the device computes.


class RankError(RuntimeError):
    """The ranks cannot go on together."""


class Request(NamedTuple):
    handle: Any
    number: int  # Every rank counts its collective calls alike.
    buffers: Any  # MPI does not keep them alive.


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
    """Making one joins the job. From then on, an exception that nothing catches ends all of it."""

    def __init__(self) -> None:
        _check_thread()
        self._mpi = mpi = _load_mpi()
        self._comm = mpi.COMM_WORLD.Dup()  # The user's own messages never meet ours.
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self.local_rank: int = self._comm.Split_type(mpi.COMM_TYPE_SHARED).rank
        self._pid, self._calls = os.getpid(), 0
        self._flying: dict[int, Request] = {}
        self._farewells: list[Any] = []
        self._gone: dict[int, tuple[int, str]] = {}  # How many calls each made, and why it left.
        self._report, sys.excepthook = sys.excepthook, self._abort
        atexit.register(self._exit)

    def start_reduction(self, array: np.ndarray) -> Request:
        """Start adding up the ranks' float32 arrays, or joining their uint32 arrays by OR, in place."""
        op = self._mpi.SUM if array.dtype == np.float32 else self._mpi.BOR
        # A copy, because given MPI_IN_PLACE Open MPI sends whole arrays up and down a tree.
        return self._start(self._comm.Iallreduce, array.copy(), array, op)

    def wait(self, request: Request) -> None:
        if request.number in self._flying:
            _poll(request.handle.Test, lambda: self._check_others(request.number))
            del self._flying[request.number]

    def work_while(self, is_busy: Callable[[], bool]) -> None:
        """MPI moves data only during its calls, so keep calling it for as long as the device computes."""
        handles = [request.handle for request in self._flying.values() if request.handle]
        while handles and not self._mpi.Request.Testall(handles) and is_busy():
            time.sleep(WORK_SLEEP)

    def broadcast(self, array: np.ndarray) -> None:
        """Overwrite a row-major array with rank 0's."""
        self.wait(self._start(self._comm.Ibcast, array.reshape(-1).view(np.uint8)))

    def gather(self, topic: str, value: T) -> list[T]:
        """Return each rank's `value`. `topic` says what this rank is at, and must be the same on all."""
        data = pickle.dumps((topic, value))
        note = (len(data).to_bytes(8, "little") + data[: NOTE_BYTES - 8]).ljust(NOTE_BYTES)
        notes = np.empty((self.size, NOTE_BYTES), np.uint8)
        self.wait(self._start(self._comm.Iallgather, np.frombuffer(note, np.uint8), notes))
        sizes, parts = notes.view("<i8")[:, 0].tolist(), list(notes[:, 8:])
        if max(sizes) > NOTE_BYTES - 8:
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
        if self.rank not in self._gone:
            self._gone[self.rank] = farewell = (0 if in_mid_call else self._calls, reason)
            others = set(range(self.size)) - {self.rank}
            self._farewells = [self._comm.isend(farewell, rank) for rank in others]

    def _start(self, call: Callable[..., Any], *arguments: Any) -> Request:
        _check_thread()
        if self.rank in self._gone:
            raise RankError(f"Rank {self.rank} {self._gone[self.rank][1]}, so the job cannot go on.")
        self._calls += 1
        request = self._flying[self._calls] = Request(call(*arguments), self._calls, arguments)
        return request

    def _listen(self) -> None:
        status = self._mpi.Status()
        while message := self._comm.improbe(status=status):
            self._gone[status.source] = message.recv()

    def _check_others(self, number: int) -> None:
        self._listen()
        for rank, (calls, reason) in self._gone.items():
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
            self.leave("ended its program", in_mid_call=bool(self._flying))
            _poll(lambda: len(self._gone) == self.size, self._listen)
            self._mpi.Request.Waitall(self._farewells)


def _poll(is_done: Callable[[], bool], look_around: Callable[[], None]) -> None:
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) > SPIN_SECONDS:
            look_around()
            time.sleep(min(waited * SLEEP_SHARE, LONGEST_SLEEP))
        elif hasattr(os, "sched_yield"):
            os.sched_yield()


def _check_thread() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise RankError(
            "Only the main thread may call MPI. Initialize, fit, evaluate and predict from there."
        )
