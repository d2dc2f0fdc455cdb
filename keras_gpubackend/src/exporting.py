"""`export`: writes a model or a compiled function to a `.kgpu` file, which the package `exported` runs."""

import functools
import hashlib
import os
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from keras.src import tree

from keras_gpubackend import files, ir, reference
from keras_gpubackend.compiler import compile
from keras_gpubackend.core import Cell, Tensor, TracedValueError
from keras_gpubackend.core.array import Array
from keras_gpubackend.engine import self_test
from keras_gpubackend.engine.program import current_options
from keras_gpubackend.errors import OutOfMemoryError
from keras_gpubackend.exported import container
from keras_gpubackend.exported.function import Variant
from keras_gpubackend.exported.structure import Position, describe
from keras_gpubackend.ir import Graph, dtypes
from keras_gpubackend.runtime import limits, selection, settings
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.src.convert import convert_to_tensor, virtual_zeros
from keras_gpubackend.src.generation import exporting as generation
from keras_gpubackend.src.jit import Jit, outline, outline_of
from keras_gpubackend.src.row_independence import result_shapes_of_a_row
from keras_gpubackend.src.trainer import Trainer
from keras_gpubackend.target.executable import Executable, Plan
from keras_gpubackend.target.profile import DeviceProfile
from keras_gpubackend.transforms.compiled import Compiled

BATCHES = (1, 2, 4, 8, 16, 32)  # A model is compiled for each size. Other batches are split into these.
NEWEST_PTX = 8, 0  # This compute capability has every instruction in the kernels' inline PTX.


def export(what: Any, path: str | os.PathLike[str], *examples: Any, profile: str | None = None) -> None:
    """Write a model's prediction, or a `jit` function with its variables, to a file that `load` runs.

    Args:
        what: A Keras model, or a function of tensors. A KerasHub causal language model without examples
            is written as a generator, for `stream`.
        path: The file to write.
        examples: Arguments of the shapes and dtypes that it is to take. A model whose inputs have known
            shapes needs none, and takes any number of rows, unless a row's result may depend on its batch.
        profile: The id of the device to make it for, such as "mali-g610". By default, the device in use.
    """
    if not callable(what):
        raise TypeError(f"export needs a Keras model or a jit function, not {what!r}.")
    device = None if profile else selection.current_device()
    if profile:
        target = limits.published(limits.known_device(profile))
    elif device is None:
        raise ValueError("The reference device has no kernels. Give export a profile, such as 'mali-g610'.")
    writer = _Writer(device.profile if device else target, device)
    try:
        with selection.use_device(None):
            if hasattr(what, "generate_step") and not examples:
                _add_generator(writer, what)
            else:
                (_add_model if isinstance(what, Trainer) else _add_function)(writer, what, examples)
    except TracedValueError as error:
        raise ValueError(f"This cannot be exported, because Python needs a tensor's value. {error}") from None
    writer.add_self_test()
    container.write(path, writer.header, writer.blobs)


def _add_generator(writer: "_Writer", model: Any) -> None:
    stages, about = generation.describe(model)
    for stage in about["stages"]:
        compiled, graph, arguments, donations, *_ = stages.traced(stage)
        try:  # No weight is folded, since each stage would then have a copy of its own.
            writer.add_variant(None, graph, arguments, compiled, [], donations)
        except OutOfMemoryError:
            if stage.capacity == stages.capacities[0]:
                raise
            break
    done = len(writer.header["variants"])
    missing = {stage.capacity for stage in about["stages"][done:]}
    about |= {
        "stages": about["stages"][:done],
        "cache_bytes": [x for x in about["cache_bytes"] if x[0] not in missing],
    }
    about["tokenizer"]["data"] = writer.compressed(about["tokenizer"]["data"])
    writer.header |= {"generator": about, "arguments": describe(None), "results": describe(None)}


def _add_function(writer: "_Writer", function: Callable[..., Any], examples: tuple[Any, ...]) -> None:
    if isinstance(function, types.MethodType) and isinstance(function.__func__, Jit):
        function = functools.partial(function.__func__.function, function.__self__)
    trace = (function if isinstance(function, Jit) else Jit(function)).trace
    examples = _narrowed(examples, lambda examples: trace(*examples))
    writer.add(None, examples, *trace(*examples))


def _narrowed(examples: Any, trace: Callable[[Any], tuple[Any, ...]]) -> Any:
    """Narrow the 64-bit examples that the program would narrow anyway, so the file needs no 64-bit type."""
    if not any(str(getattr(x, "dtype", "")) in dtypes.TYPES_64_BIT for x in tree.flatten(examples)):
        return examples
    compiled, arguments, _ = trace(examples)

    def example(position: int) -> Tensor:
        x = Tensor(arguments[position])
        with suppress(OverflowError):  # Integers that need their 64 bits keep them.
            return convert_to_tensor(x, dtypes.narrowed(x.dtype)) if position in compiled.conversions else x
        return x

    return outline(examples, example)


def _add_model(writer: "_Writer", model: Any, examples: tuple[Any, ...]) -> None:
    specs = getattr(getattr(model, "_functional", model), "_inputs_struct", None)
    if examples:
        x = tree.map_structure(convert_to_tensor, examples[0] if len(examples) == 1 else list(examples))
        x = _narrowed(x, model._trace_on_batch)
    elif specs is None or any(None in spec.shape[1:] for spec in tree.flatten(specs)):
        raise ValueError(
            "The shapes of the model's inputs are open. Pass an example: export(model, path, x)."
        )
    else:
        x = specs
    inputs = tree.flatten(x)
    counts = {y.shape[0] if y.shape else 1 for y in inputs}
    fixed = tree.flatten(specs)[0].shape[0] if specs is not None else None

    @functools.cache
    def traced(rows: int | None) -> tuple[Any, ...]:
        """Trace a batch of `rows` rows. None keeps the shapes of the inputs."""
        batch = tree.map_structure(
            lambda y: virtual_zeros((rows, *y.shape[1:]) if rows else y.shape, y.dtype), x
        )
        return batch, *model._trace_on_batch(batch)

    given_rows = fixed or (None if None in counts or counts == {0} else max(counts))
    rows_agree = len(counts - {None}) <= 1 and all(y.shape for y in inputs)
    first = traced((given_rows or 1) if rows_agree or None in counts else None)  # May build the model.
    _refuse_host_ops(first[1].graph())
    batches = [fixed] if fixed else sorted({*BATCHES, given_rows or 1})
    if not (rows_agree and _can_split(traced, len(inputs), batches)):
        if None in counts and not fixed:
            raise ValueError(
                "A row's result may depend on the rest of its batch, on the batch's size, or on state such "
                "as a random generator's, so a file of this model can take only one size of batch. Pass an "
                "example of that size: export(model, path, x)."
            )
        writer.header["fixed_rows"] = True
        return writer.add(given_rows or 1, *first)
    for rows in batches:
        try:
            writer.add(rows, *traced(rows))
        except OutOfMemoryError:
            if not writer.header["variants"]:
                raise
            break


def _can_split(traced: Callable[[int], tuple[Any, ...]], arguments: int, batches: list[int]) -> bool:
    """Say whether any batch can be run as parts whose sizes are in `batches`, with the same results."""
    with suppress(Exception):  # A model that is tied to one size of batch may fail in any way at another.
        if shapes := result_shapes_of_a_row(lambda rows: traced(rows)[1], arguments):
            return all(
                [y.shape for y in traced(rows)[1].graph().outputs]
                == [(rows * n, *rest) for n, *rest in shapes]
                for rows in batches
            )
    return False


class _Writer:
    def __init__(self, profile: DeviceProfile, device: Device | None) -> None:
        self.profile, self.device = profile, device
        about = {"device": profile.title, "api": profile.api}
        self.header: dict[str, Any] = about | {"variants": []}
        self.blobs: list[np.ndarray] = []
        self._numbers: dict[Cell | bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._uses: set[str] = set()

    def add(
        self,
        rows: int | None,
        examples: Any,
        compiled: Compiled,
        arguments: list[Array],
        results: tuple[Any, Any],
    ) -> None:
        graph, count = compiled.graph(), len(arguments)
        graph = _with_numpy_types(graph, count, len(graph.outputs) - len(compiled.writes))
        self.add_variant(rows, graph, count, compiled, compiled.invariant)
        self.header["arguments"] = describe(outline(examples, Position))
        self.header["results"] = describe(outline_of(*results, placeholder=Position))

    def add_variant(
        self,
        rows: int | None,
        graph: Graph,
        count: int,
        compiled: Compiled,
        invariant: list[int],
        donations: Sequence[tuple[int, int]] = (),
    ) -> None:
        """The inputs of `graph` are `count` arguments, and then the other inputs of `compiled`."""
        arrays = [x.numpy() for x in compiled.inputs([])]
        executable, folded = self._compile(graph, invariant, dict(enumerate(arrays, count)), donations)
        cells: list[Cell | None] = [cell if cell in compiled.writes else None for cell in compiled.reads]
        cells = [None] * (len(arrays) - len(cells)) + cells + [None] * len(folded)
        read = {*executable.main.slots_used(), *executable.outputs}
        inputs = [
            self._blob(array, cell) if slot in read else None
            for slot, (array, cell) in enumerate(zip(arrays + folded, cells), count)
        ]
        writes = [self._blob(cell.array.numpy(), cell) for cell in compiled.writes]
        sizes = [int(x.nbytes) for x in graph.inputs[:count]] + [
            self.blobs[n].size for n in inputs if n is not None
        ]
        needs = _needs(executable, sizes, self.profile)
        if needs["memory_bytes"] > self.profile.memory_bytes:
            raise OutOfMemoryError(
                f"This needs {needs['memory_bytes']:,} bytes of memory, and {self.profile.title} has "
                f"{self.profile.memory_bytes:,}. Use a smaller batch or a smaller model."
            )
        text = self.compressed(executable.to_json().encode())
        self._uses |= self_test.uses_of(executable.kernels())
        input_types, output_types = (
            [ir.Type(ir.to_static(x.shape), x.dtype) for x in xs] for xs in (graph.inputs, graph.outputs)
        )
        result_types = output_types[: len(output_types) - len(writes)]
        variant = Variant(rows, needs, text, input_types[:count], inputs, result_types, writes)
        self.header["variants"].append(variant._asdict())

    def add_self_test(self) -> None:
        """A loaded file has no compiler to make its self-test, so a file for a GPU carries it."""
        if self.profile.family != "cpu":
            tests = self_test.known_answers(self._uses, self.profile, settings.math())
            self.header["self_test"] = [self.compressed(test.to_bytes()) for test in tests]

    def _compile(
        self,
        graph: Graph,
        invariant: list[int],
        arrays: dict[int, np.ndarray],
        donations: Sequence[tuple[int, int]],
    ) -> tuple[Executable, list[np.ndarray]]:
        """Return the executable, and the values that depend only on frozen weights, which are folded here."""
        _refuse_host_ops(graph)
        passes: dict[str, Graph] = {}
        options = current_options(self.profile)._replace(
            checks=False, observe=passes.__setitem__, donations=tuple(donations)
        )
        if self.device:
            with self.device.running():
                executable = self_test.compile_tested(graph, self.device, invariant, options)
            self.profile = self.device.profile
        else:
            executable = compile(graph, self.profile, invariant, options)
        folded = reference.run(passes["invariant"], [arrays[position] for position in executable.invariant])
        return executable._replace(invariant=[], before=Plan(0, [], [], [], [], [])), folded

    def compressed(self, data: bytes) -> int:
        return self._blob(np.frombuffer(files.compressed(data), np.uint8))

    def _blob(self, array: np.ndarray, variable: Cell | None = None) -> int:
        """Store `array` and return its index. Equal arrays share one blob, unless the program writes them."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if id(array) not in self._digests:  # Every variant has the same weights, which are slow to hash.
            self._digests[id(array)] = hashlib.sha256(data.data).digest()
            weakref.finalize(array, self._digests.pop, id(array))
        number = self._numbers.setdefault(variable or self._digests[id(array)], len(self.blobs))
        if number == len(self.blobs):
            self.blobs.append(data)
        return number


def _refuse_host_ops(graph: Graph) -> None:
    if host := next((node for node in graph.walk() if node.primitive.calls_host), None):
        name = getattr(host.params["function"], "__name__", "An op")
        raise ValueError(
            f"{name}{host.origin and f' in layer {host.origin!r}'} runs on the host, in Python, "
            "and so cannot be exported. Compute it before or after the part that you export."
        )


def _with_numpy_types(graph: Graph, arguments: int, results: int) -> Graph:
    """Arguments and results of a float type that NumPy lacks are passed as float32."""

    def stored(x: ir.Value) -> str:
        return "float32" if x.dtype in dtypes.FLOATS and x.dtype not in ("float16", "float64") else x.dtype

    inputs = [ir.Value(x.shape, stored(x) if i < arguments else x.dtype) for i, x in enumerate(graph.inputs)]
    outputs = graph.inline([ir.apply("cast", x, dtype=old.dtype) for x, old in zip(inputs, graph.inputs)])
    return Graph(
        inputs, [ir.apply("cast", y, dtype=stored(y)) for y in outputs[:results]] + outputs[results:]
    )


def _needs(executable: Executable, inputs: list[int], profile: DeviceProfile) -> dict[str, Any]:
    kernels, main = executable.kernels(), executable.main
    buffers = [*inputs, *main.own_outputs().values(), *main.scratch, *map(len, main.constants)]
    needs: dict[str, Any] = {
        "memory_bytes": sum(buffers),
        "max_buffer_bytes": max(buffers, default=0),
        "max_group": max((x.group for x in kernels if x.cooperative or x.states_group), default=1),
        "usable_local_bytes": max((kernel.local_bytes for kernel in kernels), default=0),
        "max_arguments": max((len(kernel.parameters) + 2 for kernel in kernels), default=0),
    }
    if profile.family == "cpu":  # Kernels for a CPU keep whole blocks on a work-item's stack.
        needs["family"] = "cpu"
    texts = [text for kernel in kernels for text in (kernel.source, *kernel.helpers)]
    types = {word for kernel in kernels for use in kernel.uses for word in use.split(":")}
    needs |= {
        "float_bits" if x == "float64" else "integer_bits": 64 for x in dtypes.TYPES_64_BIT if x in types
    }
    if any("asm" in text for text in texts):
        needs["compute_capability"] = min(profile.compute_capability, NEWEST_PTX)
    return needs
