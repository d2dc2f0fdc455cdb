"""The binary GEMM for CPUs: out[m, n] = sum over k of popcount(a[m, k] ^ b[k, n]).

Popcount  Few CPUs have a fast one for vectors, so most words are never counted. Carry-save adders turn three
          words into a sum and a carry of twice the weight (the Harley-Seal method). Only what is left over,
          or has reached the weight 2 ** LEVELS, is counted.
Layouts   b is packed into panels one vector wide. a is read in place, a word at a time.
Tile      A work-item owns `block_m` x `block_n` results and goes row by row, while its panels stay in the L1
          cache. It computes one vector at a time, because the adders for one take all of AVX2's registers.
Edges     Columns beyond N are the panels' zero padding, and are not stored.
"""

from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, literal, splat
from keras_gpubackend.ir import nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.skeletons.gemm.common import GemmKernel, node_of, round_up
from keras_gpubackend.target import GemmProblem, GemmSchedule, GemmSkeleton, LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile

from .gemm import vector_width

LEVELS = 4
BLOCK_K = 2**LEVELS  # This many words give one carry out of the last level.
MAX_UNROLLED_K = 40  # A sum of up to this many words is fully unrolled, which leaves the fewest to count.
MAX_BLOCK_N = 512
CHOICES = {"panel_words": (2048, 4096, 8192, 32768), "item_words": (2**16, 2**18, 2**20)}


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    thread_n: int


def schedule(
    profile: DeviceProfile, problem: GemmProblem, panel_words: int = 4096, item_words: int = 2**18
) -> GemmSchedule:
    """A work-item keeps about `panel_words` of b in the cache, and compares about `item_words` pairs."""
    _, m, runs, run, n = map(nominal, problem[:5])
    k, width = runs * run, vector_width(profile, n)
    tiles_n = ceil_div(n, min(max(panel_words // k, WORD_BITS), MAX_BLOCK_N))
    block_n = round_up(ceil_div(n, tiles_n), WORD_BITS)  # The epilogue may pack the results into whole words.
    block_m = min(item_words // (k * block_n), m * tiles_n // (2 * profile.compute_units))
    return GemmSchedule(Tiling(max(block_m, 1), block_n, width), panel=width)


class _Counter:
    """Counts the set bits of the words added: `total`, plus those of `pending[level]` times 2 ** level."""

    def __init__(self, body: Body, width: int) -> None:
        self.body, self.zero = body, literal(0, "uint32", width)
        self.total = body.mutable(self.zero)
        self.pending: list[list[Expr]] = [[] for _ in range(LEVELS)]

    def word(self, text: str) -> Expr:
        return self.body.snapshot(self.zero._replace(text=text))

    def _count(self, word: Expr, level: int) -> None:
        count = self.body.call("count_bits_by_halves", "uint32", word)
        self.body.accumulate(self.total, f"{count} << {level}")

    def add(self, word: Expr, level: int = 0) -> None:
        if level == LEVELS:
            self._count(word, level)
        elif len(self.pending[level]) < 2:
            self.pending[level].append(word)
        else:
            old, other = self.pending[level]
            odd = self.word(f"{other} ^ {word}")
            self.pending[level] = [self.word(f"{old} ^ {odd}")]
            # The carry is the majority of the three, spelt so that Clang finds AVX-512's `vpternlog`.
            self.add(self.word(f"(({old} ^ {word}) & {odd}) ^ {word}"), level + 1)

    def start_loop(self) -> None:
        """Give each level a loop-carried variable. Every iteration must then call `end_iteration`."""
        self.variables = [self.body.mutable(self.zero) for _ in range(LEVELS)]
        self.pending = [[variable] for variable in self.variables]

    def end_iteration(self) -> None:
        for level, variable in enumerate(self.variables):
            if len(self.pending[level]) == 2:
                self.add(self.zero, level)
            self.body.assign(variable, self.pending[level][0])
            self.pending[level] = [variable]

    def result(self) -> Expr:
        for level in range(LEVELS):
            if len(self.pending[level]) == 2 and any(self.pending[level + 1 :]):
                self.add(self.zero, level)  # This is cheaper than a count, and the carry may meet another.
            for word in self.pending[level]:
                self._count(word, level)
        return self.total


def _distances(gemm: GemmKernel, row: Index, columns: Index) -> Expr:
    """Return one vector of results."""
    body, runs, run, counter = gemm.body, int(gemm.runs), int(gemm.run), _Counter(gemm.body, columns.width)

    def add(r: Index, start: Index, count: int) -> None:
        for k in range(count):
            x = splat(body.value(gemm.a, gemm.in_a(row, r, start + k)), columns.width)
            counter.add(counter.word(f"{x} ^ {body.value(gemm.b, gemm.in_b(r, start + k, columns))}"))

    if runs * run <= MAX_UNROLLED_K:
        for number in range(runs):
            add(Index(number), Index(), run)
        return counter.result()
    counter.start_loop()
    whole = run - run % BLOCK_K
    with body.loop(0, runs, runs - 1) as r:
        if whole:
            with body.loop(0, whole, whole - BLOCK_K, BLOCK_K) as start:
                add(r, start, BLOCK_K)
                counter.end_iteration()
        add(r, Index(whole), run - whole)
        counter.end_iteration()
    return counter.result()


def emit(body: Body, group: Group) -> LaunchConfig:
    block_m, block_n, width = node_of(body).params["tiling"]
    gemm = GemmKernel(body, block_m, block_n)
    gemm.set_tile(body.global_id(gemm.tiles))
    n, lanes, top, left = gemm.n, Index.lanes(width), gemm.tile_m * block_m, gemm.tile_n * block_n
    bottom = body.minimum(top + block_m, gemm.m)
    count = body.minimum(block_n, f"{body.text(n)} - {body.text(left)}")
    results = body.array("uint", block_n, "sums")
    with body.loop(top, bottom, gemm.m - 1) as row:
        with body.loop(0, count, block_n - width, width) as j:
            columns = body.named(left + j, round_up(n, width) - width, width) + lanes
            body.write(results, j + lanes, _distances(gemm, row, columns))
        if gemm.bit_packing:
            gemm.finish_words(row, left, count, width, results, Index())
        else:
            for j in body.vector_loop(Index(), count, n, width):
                column = body.named(left + j.first_lane, n - j.width, j.width) + Index.lanes(j.width)
                gemm.finish(row, column, body.fetch(results, j, "uint32"))
    return gemm.launch_config()


SKELETON = GemmSkeleton(schedule, emit, CHOICES)
