"""The PTX instructions that the tensor-core kernels share, and the shared memory that they work on."""

from collections.abc import Sequence

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.source import ALIGNMENT, Expr, Memory, literal
from keras_gpubackend.target.kernel import DYNAMIC_SHARED

TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}
MOVES = {16: "uint4", 8: "uint2", 4: "uint", 2: "ushort"}  # The type that moves so many bytes.
WARP = 32


def instruction(body: Body, text: str, outputs: str = "", inputs: str = "") -> None:
    """Write an instruction that keeps its place among the kernel's loads and stores."""
    body.line(f'asm volatile("{text};" : {outputs} : {inputs} : "memory");')


def operands(constraint: str, values: Sequence[object]) -> str:
    return ", ".join(f'"{constraint}"({x})' for x in values)


def registers(first: int, count: int) -> str:
    """Return PTX's vector of `count` operands, numbered from `first`."""
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def dynamic_shared(body: Body, nbytes: int) -> Memory:
    """Return an array in dynamic shared memory, which may exceed 48 KB."""
    start, body.helpers[DYNAMIC_SHARED] = body.local_bytes, None
    body.local_bytes += nbytes
    return Memory(f"((float *)(dynamic_shared + {start}))", "float", body.dialect.local_memory, ALIGNMENT)


def shared_address(body: Body, memory: Memory) -> Expr:
    """Return the 32-bit address by which instructions know an array in shared memory."""
    return body.let(f"(uint)__cvta_generic_to_shared({memory.pointer})", "uint32")


def copy_async(body: Body, to: str, source: str, nbytes: int, given: object) -> None:
    """Start filling `nbytes` of shared memory: with `given` bytes from `source`, and then with zeros."""
    text = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global [%0], [%1], %2, %3"
    inputs = f'"r"({to}), "l"(__cvta_generic_to_global({source})), "n"({nbytes}), "r"({given})'
    instruction(body, text, inputs=inputs)


def commit_copies(body: Body) -> None:
    instruction(body, "cp.async.commit_group")


def wait_for_copies(body: Body, pending: int) -> None:
    """Wait for all the groups of copies that this thread has committed, but the `pending` newest."""
    instruction(body, "cp.async.wait_group %0", inputs=f'"n"({pending})')


def load_matrices(body: Body, address: str, transposed: bool) -> list[Expr]:
    """Load four 8 x 8 matrices of halves. Lane l has the `address` of row l % 8 of matrix l / 8."""
    words = [body.snapshot(literal(0, "uint32")) for _ in range(4)]
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {registers(0, 4)}, [%4]"
    instruction(body, text, operands("=r", words), operands("r", [address]))
    return words


def mma(body: Body, dtype: str, sums: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr]) -> None:
    """Add the product of a 16-row fragment and an 8-column one, each 32 bytes deep, to four `sums`."""
    kind, depth = TYPES[dtype], 8 if dtype == "float32" else 16
    fragments = [(a, b)]
    if body.target.profile.compute_capability < (8, 0):  # Turing's instruction is half as deep.
        depth, fragments = 8, [(a[:2], b[:1]), (a[2:], b[1:])]
    for left, right in fragments:
        places = (
            registers(0, 4),
            registers(4, len(left)),
            registers(4 + len(left), len(right)),
            registers(0, 4),
        )
        text = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 {', '.join(places)}"
        body.line(f'asm volatile("{text};" : {operands("+f", sums)} : {operands("r", [*left, *right])});')
