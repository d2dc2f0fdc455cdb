"""Making a step fit a memory limit, and saying what that took.

The planner first recomputes activations, which changes no bit. If that is not enough, or if one temporary
exceeds the device's largest buffer, the graph is computed in blocks of rows.
"""

from collections import Counter
from collections.abc import Callable, Collection

from keras_gpubackend.compiler.lowering.row_blocks import split_rows
from keras_gpubackend.errors import OutOfMemoryError, TensorTooLarge
from keras_gpubackend.ir import Dim, Graph, is_dynamic
from keras_gpubackend.target.executable import Executable, Footprint, executed, size_class

MAX_ATTEMPTS = 6  # Each halves the blocks, and so doubles their launches.
LAYERS_NAMED = 3


def input_bytes(graph: Graph) -> int:
    return sum(size_class(int(x.nbytes)) for x in graph.inputs)


def fit(
    graph: Graph,
    invariant: Collection[int],
    compile_graph: Callable[[Graph, Collection[int]], Executable],
    limit: int,
    max_buffer_bytes: int,
) -> Executable:
    """Return an executable that holds at most `limit` bytes, or else the smallest that was found."""
    inputs, whole = input_bytes(graph), graph

    def compile(graph: Graph) -> Executable:
        return compile_graph(graph, invariant)

    try:
        best = compile(graph)
    except TensorTooLarge as error:
        best, whole = _within_buffers(whole, compile, min(max_buffer_bytes, error.nbytes - 1), error)
    if invariant and best.peak_bytes(inputs) > limit and 2 * sum(best.before.outputs) > limit - inputs:
        # There is no room to keep a second, packed copy of frozen weights.
        return fit(graph, (), compile_graph, limit, max_buffer_bytes)
    wanted = best.main.footprint
    block_bytes = max(best.main.scratch, default=0)
    for _ in range(MAX_ATTEMPTS):
        peak, scratch = best.peak_bytes(inputs), sum(best.main.scratch)
        if peak <= limit or peak - scratch >= limit:
            break
        block_bytes = int(block_bytes * min((limit - peak + scratch) / scratch, 0.5))
        if (blocked := split_rows(whole, block_bytes)) is not whole:
            best = min(best, _in_blocks(compile(blocked), wanted), key=lambda x: x.peak_bytes(inputs))
    return best


def _within_buffers(
    graph: Graph, compile: Callable[[Graph], Executable], block_bytes: int, error: TensorTooLarge
) -> tuple[Executable, Graph]:
    """Lowering may make a temporary several times as large as the graph's own, so try ever smaller blocks."""
    for halvings in range(MAX_ATTEMPTS):
        if (blocked := split_rows(graph, block_bytes >> halvings)) is not graph:
            try:
                executable = compile(blocked)
            except TensorTooLarge:
                continue
            return _in_blocks(executable, executable.main.footprint), blocked
    raise error


def _in_blocks(executable: Executable, first: Footprint) -> Executable:
    """Note that the graph was split, beside what it would have taken otherwise."""
    executable.main.footprint = first._replace(live=executable.main.footprint.live, is_in_blocks=True)
    return executable


def by_layer(graph: Graph, executable: Executable) -> Counter[str]:
    """Return the bytes that each layer's temporaries take at the peak, and those of everything else."""
    found = Counter[str]()
    for x, origin in executable.main.footprint.live:
        found[origin.split(", ")[0] or "(no layer)"] += int(x.nbytes)
    others = executable.peak_bytes(input_bytes(graph)) - sum(map(size_class, executable.main.scratch))
    return found + Counter({"variables, inputs and results": others})


def remedy(graph: Graph, executable: Executable) -> str:
    """Return what was done to make a step fit and what that costs, or "" if nothing was needed."""
    plan, peak = executable.main, executable.peak_bytes(input_bytes(graph))
    first = plan.footprint
    methods = ["recomputes activations"] * first.recomputes + ["works in blocks of rows"] * first.is_in_blocks
    if not methods:
        return ""
    extra = sum(x.work * times for x, times in executed(plan.steps)) / max(first.work, 1) - 1
    saved = first.scratch_bytes - sum(map(size_class, plan.scratch))
    instead = f" in place of {_megabytes(peak + saved)}" * (saved > 0)
    return (
        f"To fit in memory, this step {' and '.join(methods)}: it holds {_megabytes(peak)}{instead}, for "
        f"{max(extra, 0):.0%} more arithmetic."
    )


def too_large(graph: Graph, executable: Executable, limit: int, device: str) -> OutOfMemoryError:
    peak = executable.peak_bytes(input_bytes(graph))
    largest = by_layer(graph, executable).most_common(1 + LAYERS_NAMED)
    users = ", ".join(f"{name} ({_megabytes(count)})" for name, count in largest)
    advice = "Use a smaller model, a narrower dtype, or an optimizer with less state."
    batch = next((x.shape[0] for x in graph.inputs if x.shape and isinstance(x.shape[0], Dim)), 0)
    values = [*graph.inputs, *graph.outputs, *(x for x, _ in executable.main.footprint.live)]
    growing = sum(int(x.nbytes) for x in values if is_dynamic(*x.shape))
    # The margin allows for other tiles and other choices at another size.
    if growing and (rows := int(0.9 * int(batch) * (1 - (peak - limit) / growing))) > 0:
        advice = f"Lower the batch size from {int(batch)} to about {rows}."
    return OutOfMemoryError(
        f"This step needs at least {_megabytes(peak)} of memory, but only {_megabytes(limit)} can be used on "
        f"{device}. The most goes to: {users}. {advice}"
    )


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
