"""A process that runs programs, so that a crash or a hang ends one program and not the run."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
from typing import NamedTuple

TIMEOUT = 180  # Seconds for one program, on a busy machine.
LIFETIME = 250  # In programs: a driver keeps all that it has built.
FINDINGS = ("wrong", "broken", "error", "crash", "hang")  # The other verdicts are "ok" and "invalid".


class Program(NamedTuple):
    kind: str
    family: str
    guard: str  # One of `programs.GUARDS`.
    eager_too: bool
    source: str


def is_large(seed):
    return seed % 4 == 3


UNKNOWN = Program("unknown", "unknown", "unknown", False, "")


class Outcome(NamedTuple):
    program: Program
    verdict: str
    reason: str
    core_seconds: float = 0


def serve(connection):
    """Answer each seed or program with the program, and then with its outcome."""
    from tests.fuzz.startup import programs

    spent = 0
    while True:
        job = connection.recv()
        program = job if isinstance(job, Program) else programs.generate(job)
        connection.send(program)
        verdict = programs.judge(program)
        before, spent = spent, sum(os.times()[:4])
        connection.send(Outcome(program, *verdict, spent - before))


def _start(serve, connection, caches):
    # Thousands of kernels that never come again would push the user's own out of the caches.
    os.environ.update(XDG_CACHE_HOME=caches, POCL_CACHE_DIR=os.path.join(caches, "pocl"))
    os.setsid()  # A Ctrl-C is for the run, and must not look like a crash of this program.
    with contextlib.suppress(EOFError, ConnectionError):
        serve(connection)


def _cache_folder():
    # PoCL's builders outlive a killed worker by one kernel, which they may write while the folder is removed.
    return tempfile.TemporaryDirectory(prefix="fuzz-", ignore_cleanup_errors=True)


class Worker:
    def __init__(self, serve=serve):
        self._serve = serve
        self._process, self._caches, self._count = None, _cache_folder(), 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop()
        self._caches.cleanup()

    def run(self, job, timeout=TIMEOUT):
        """Return the outcome of a seed or a program."""
        if not self._process:
            self._fork()
        program = UNKNOWN
        try:
            self._connection.send(job)
            program = self._receive(timeout)
            outcome = self._receive(timeout)
        except TimeoutError:
            outcome = Outcome(program, "hang", f"no result in {timeout} s")
        except (EOFError, ConnectionError):
            self._process.join(timeout)
            code = self._process.exitcode or 0
            outcome = Outcome(program, "crash", signal.Signals(-code).name if code < 0 else f"status {code}")
        self._count += 1
        if self._count % LIFETIME == 0:
            self.__exit__()
            self._caches = _cache_folder()
        elif outcome.verdict in FINDINGS:  # It may have spoiled memory, and the next must not take the blame.
            self._stop()
        return outcome

    def _receive(self, timeout):
        if not self._connection.poll(timeout):
            raise TimeoutError
        return self._connection.recv()

    def _fork(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.fuzz.startup"])
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_start, args=(self._serve, theirs, self._caches.name))
        self._process.start()
        theirs.close()

    def _stop(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
