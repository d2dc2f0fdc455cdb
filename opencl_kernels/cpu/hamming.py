"""The bit-packed product for CPUs: out[m, n] = sum over k of the set bits in a[m, k] ^ b[k, n].

Counting  Few CPUs count the bits of a vector quickly, so most words are never counted. Carry-save adders
          turn three words into a sum and a carry of twice the weight (Harley and Seal's method), and only
          what is left over, or has reached the weight 2 ** LEVELS, is counted.
Layouts   b is packed into panels of one vector. a is read where it lies, a word at a time.
Tile      A work-item owns `height` x `span` results, and goes row by row. Its panels stay in the nearest
          cache, and the adders of one vector of results take all the registers that AVX2 has.
Edges     Columns beyond N are the panels' zeros, and are not stored.
"""

from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, literal, splat
from keras_gpubackend.ir import nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.skeletons.gemm.common import Contraction, rounded
from keras_gpubackend.target import GemmProblem, GemmSchedule, GemmSkeleton, LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile

LEVELS = 4
BLOCK = 2**LEVELS  # The words that give one carry out of the last level.
UNROLLED = 40  # A sum of up to this many words is written out, which leaves the fewest to count.
WIDEST = 512
CHOICES = {"panel_words": (2048, 4096, 8192, 32768), "item_words": (2**16, 2**18, 2**20)}


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    thread_n: int


def schedule(
    profile: DeviceProfile, product: GemmProblem, panel_words: int = 4096, item_words: int = 2**18
) -> GemmSchedule:
    """A work-item keeps about `panel_words` of b in the cache, and compares about `item_words` with them."""
    _, m, runs, run, n = map(nominal, product[:5])
    k, width = runs * run, profile.vector_width
    while width > 4 and width >= 2 * n:
        width //= 2
    parts = ceil_div(n, min(max(panel_words // k, WORD_BITS), WIDEST))
    span = rounded(ceil_div(n, parts), WORD_BITS)  # Whole words, so that the results can be packed in turn.
    height = min(item_words // (k * span), m * parts // (2 * profile.compute_units))
    return GemmSchedule(Tiling(max(height, 1), span, width), panel=width)


class _Counter:
    """The set bits of all the words added so far: `total`, and those of `waiting[level]` times 2 ** level."""

    def __init__(self, body: Body, width: int) -> None:
        self.body, self.zero = body, literal(0, "uint32", width)
        self.total = body.snapshot(self.zero)
        self.waiting: list[list[Expr]] = [[] for _ in range(LEVELS)]

    def _word(self, text: str) -> Expr:
        return self.body.snapshot(self.zero._replace(text=text))

    def _count(self, word: Expr, level: int) -> None:
        self.body.line(
            f"{self.total} += {self.body.call('count_bits_by_halves', 'uint32', word)} << {level};"
        )

    def add(self, word: Expr, level: int = 0) -> None:
        if level == LEVELS:
            self._count(word, level)
        elif len(self.waiting[level]) < 2:
            self.waiting[level].append(word)
        else:
            old, other = self.waiting[level]
            odd = self._word(f"{other} ^ {word}")
            self.waiting[level] = [self._word(f"{old} ^ {odd}")]
            # The majority of the three, spelt so that Clang finds AVX-512's three-way instruction.
            self.add(self._word(f"(({old} ^ {word}) & {odd}) ^ {word}"), level + 1)

    def use_variables(self) -> None:
        """Start each level with a variable, for loops to carry. `settle` must end each loop's body."""
        self.variables = [self.body.snapshot(self.zero) for _ in range(LEVELS)]
        self.waiting = [[variable] for variable in self.variables]

    def settle(self) -> None:
        for level, variable in enumerate(self.variables):
            if len(self.waiting[level]) == 2:
                self.add(self.zero, level)
            self.body.line(f"{variable} = {self.waiting[level][0]};")
            self.waiting[level] = [variable]

    def result(self) -> Expr:
        for level in range(LEVELS):
            if len(self.waiting[level]) == 2 and any(self.waiting[level + 1 :]):
                self.add(self.zero, level)  # Cheaper than a count, and the carry may meet another.
            for word in self.waiting[level]:
                self._count(word, level)
        return self.total


def _distances(body: Body, product: Contraction, row: Index, columns: Index) -> Expr:
    """Return one vector of results."""
    runs, run = map(int, product.a.shape[2:])
    counter = _Counter(body, columns.width)

    def add(which: Index, start: Index, count: int) -> None:
        for k in range(count):
            x = splat(body.value(product.a, product.in_a(row, which, start + k)), columns.width)
            y = body.value(product.b, product.in_b(which, start + k, columns))
            counter.add(body.snapshot(x._replace(text=f"{x} ^ {y}")))

    if runs * run <= UNROLLED:
        for which in range(runs):
            add(Index(which), Index(), run)
        return counter.result()
    counter.use_variables()
    whole = run - run % BLOCK
    with body.loop(0, runs, runs - 1) as each:
        if whole:
            with body.loop(0, whole, whole - BLOCK, BLOCK) as start:
                add(each, start, BLOCK)
                counter.settle()
        add(each, Index(whole), run - whole)
        counter.settle()
    return counter.result()


def emit(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    height, span, width = group.anchor.params["tiling"]
    product = Contraction(body, group, height, span)
    product.place(body.global_id(product.tiles))
    m, n, lanes = product.m, product.n, Index.lanes(width)
    top, left = product.down * height, product.across * span
    bottom = body.let(f"min({body.text(top + height)}, {body.text(m)})")
    count = body.let(f"min({span}, {body.text(n)} - {body.text(left)})")
    sums = body.array("uint", span, "sums")
    with body.loop(top, bottom, m - 1) as row:
        with body.loop(0, count, span - width, width) as j:
            columns = body.named(left + j, rounded(n, width) - width, width) + lanes
            body.write(sums, j + lanes, _distances(body, product, row, columns))
        product.finish_row(row, left, count, width, sums, Index())
    return product.launch_config()


SKELETON = GemmSkeleton(schedule, emit, CHOICES)
