"""The PTX instructions that the tensor-core kernels share, and the shared memory that they work on."""

from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import ALIGNMENT, Expr, Memory, literal
from keras_gpubackend.ir import dtypes
from keras_gpubackend.skeletons.matrix_instruction import Fragment, Layout, MatrixInstruction
from keras_gpubackend.target.kernel import DYNAMIC_SHARED
from keras_gpubackend.target.profile import DeviceProfile

TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32", "int8": "s8"}
WARP = 32


def instruction(body: Body, text: str, outputs: str = "", inputs: str = "") -> None:
    """Write an instruction that the compiler may not reorder with the kernel's loads and stores."""
    body.line(f'asm volatile("{text};" : {outputs} : {inputs} : "memory");')


def operands(constraint: str, values: Sequence[object]) -> str:
    return ", ".join(f'"{constraint}"({x})' for x in values)


def registers(first: int, count: int) -> str:
    """Return PTX's vector of `count` operands, numbered from `first`."""
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def dynamic_shared(body: Body, nbytes: int, element: str = "float") -> Memory:
    """Return an array in dynamic shared memory, which may exceed 48 KB."""
    start, body.helpers[DYNAMIC_SHARED] = body.local_bytes, None
    body.local_bytes += nbytes
    return Memory(f"(({element} *)(dynamic_shared + {start}))", element, body.dialect.local_memory, ALIGNMENT)


def shared_address(body: Body, memory: Memory) -> Expr:
    """Return the 32-bit address that PTX instructions take for an array in shared memory."""
    return body.let(f"(uint)__cvta_generic_to_shared({memory.pointer})", "uint32")


def copy_async(body: Body, to: str, source: str, nbytes: int, given: object) -> None:
    """Start filling `nbytes` of shared memory: with `given` bytes from `source`, and then with zeros."""
    text = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global [%0], [%1], %2, %3"
    inputs = f'"r"({to}), "l"(__cvta_generic_to_global({source})), "n"({nbytes}), "r"({given})'
    instruction(body, text, inputs=inputs)


def commit_copies(body: Body) -> None:
    instruction(body, "cp.async.commit_group")


def wait_for_copies(body: Body, pending: int) -> None:
    """Wait until at most `pending` of the groups of copies that this thread has committed are in flight."""
    instruction(body, "cp.async.wait_group %0", inputs=f'"n"({pending})')


def load_matrices(body: Body, address: str, transposed: bool) -> list[Expr]:
    """Load four 8 x 8 matrices of halves. Lane l has the `address` of row l % 8 of matrix l / 8."""
    words = [body.mutable(literal(0, "uint32")) for _ in range(4)]
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {registers(0, 4)}, [%4]"
    instruction(body, text, operands("=r", words), operands("r", [address]))
    return words


def load_fragments(
    body: Body,
    lane: Index,
    layout: Layout,
    itemsize: int,
    corners: Sequence[tuple[Index, Index]],
    address: Callable[[Index, Index], str],
    k_major: bool,
) -> list[Fragment] | None:
    """Load the fragments that start at each (mn, k) of `corners` by `ldmatrix`, or return None if it cannot.

    `address(mn, k)` is C for an element's address. One `ldmatrix` loads four 8 x 8 matrices, whose starts
    must form a parallelogram: fourth = second + third - first.
    """
    # Across the warp, each word is one of `ldmatrix`'s matrices, which starts at lane 0's element.
    firsts = [layout.position(0, i) for i in range(0, layout.elements, 4 // itemsize)]
    matrices = [(top + mn, start + k) for top, start in corners for mn, k in firsts]
    if len(matrices) % 4 or not (k_major or itemsize == 2):
        return None
    (matrix, line), words = divmod(lane, 8), []
    for i in range(0, len(matrices), 4):
        top, start = (
            first + matrix % 2 * (second - first).constant + matrix // 2 * (third - first).constant
            for first, second, third in zip(*matrices[i : i + 3])
        )
        at = (top + line, start) if k_major else (top, start + line)
        words += load_matrices(body, address(*at), transposed=not k_major)
    return [words[i : i + len(firsts)] for i in range(0, len(words), len(firsts))]


def to_tf32(body: Body, word: Expr) -> Expr:
    """Round the float32 whose bits are `word`."""
    rounded = body.mutable(literal(0, "uint32"))
    body.line(f'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"({rounded}) : "f"(as_float({word})));')
    return rounded


def _mma(dtype: str, m: int, k: int) -> MatrixInstruction:
    """Describe `mma.sync` with 8 columns, by "Matrix Fragments for mma.m16n8k16" and so on in the PTX ISA.

    Each word of a fragment is part of a matrix of 8 lines of 16 bytes, and each four lanes hold one line.
    """
    per_word, halves = 4 // dtypes.NUMPY[dtype].itemsize, m // 8
    sums, constraint = ("s32", "+r") if dtype == "int8" else ("f32", "+f")
    name = f"mma.sync.aligned.m{m}n8k{k}.row.col.{sums}.{TYPES[dtype]}.{TYPES[dtype]}.{sums}"

    def operand(matrices: int) -> Layout:
        """Its words go down the `matrices` first, and then along k."""

        def position(lane: Any, i: int) -> tuple[Any, Any]:
            along, down = divmod(i // per_word, matrices)
            return lane // 4 + 8 * down, (lane % 4 + 4 * along) * per_word + i % per_word

        return Layout(8 * matrices * k // WARP, position)

    def text(c: Fragment, a: Fragment, b: Fragment) -> str:
        in_c, in_a, in_b = registers(0, len(c)), registers(len(c), len(a)), registers(len(c) + len(a), len(b))
        bindings = f"{operands(constraint, c)} : {operands('r', [*a, *b])}"
        return f'asm volatile("{name} {in_c}, {in_a}, {in_b}, {in_c};" : {bindings});'

    c = Layout(2 * halves, lambda lane, i: (lane // 4 + i // 2 * 8, lane % 4 * 2 + i % 2))
    return MatrixInstruction(name, dtype, WARP, operand(halves), operand(1), c, text)


# By the first compute capability that has them. float32 goes as TF32.
INSTRUCTIONS = {
    (7, 5): [_mma("float16", 16, 8), _mma("int8", 8, 16)],
    (8, 0): [_mma("float16", 16, 16), _mma("bfloat16", 16, 16), _mma("float32", 16, 8), _mma("int8", 16, 32)],
}


def instructions(profile: DeviceProfile) -> dict[str, MatrixInstruction]:
    """Return the card's best matrix instruction for each dtype that it has one for."""
    rows = (row for first, row in INSTRUCTIONS.items() if first <= profile.compute_capability)
    return {x.dtype: x for row in rows for x in row} if profile.peak.matrix_flops else {}
