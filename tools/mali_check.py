"""Judges our kernels by what Mesa's Mali compilers make of them. Nothing is run.

No kernel may fail to compile or spill. The main loop of each built-in workload, the one with the most
multiply-adds, must also keep within bounds. The exit status is 1 otherwise.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_gpubackend import composites, ir  # noqa: F401 - `composites` adds attention to the primitives.
from keras_gpubackend.cli import models
from keras_gpubackend.compiler import compile
from keras_gpubackend.ir.primitives.attention import Pattern
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.target import Options
from keras_gpubackend.target.kernel import program_source
from tools import mali_compiler

Traced = tuple[ir.Graph, list[int]]  # With the positions of its invariant inputs.


class Workload(NamedTuple):
    trace: Callable[[], Traced]
    instructions: float = 1.8  # For each multiply-add, at most;
    loads: float = 0.14  # and likewise.
    math: str = "default"
    kind: str = ""  # How the main kernel's name starts, so that a fallback cannot pass in its place.


def matmul(dtype: str) -> Traced:
    operands = [ir.Value((1024, 1024), dtype) for _ in range(2)]
    return ir.Graph(operands, [ir.apply("matmul", *operands)]), []


def attention(head_dim: int, is_masked: bool = False) -> Traced:
    """The sizes are a small vision transformer's. If masked, it is causal, with two padding masks."""
    batch, length = ir.Dim.named("batch", 2), ir.Dim.named("time", 197) if is_masked else 197
    inputs = [ir.Value((batch, length, 3, head_dim), "float32") for _ in range(3)]
    if is_masked:
        inputs += [ir.Value((batch, 1, length, 1), "bool"), ir.Value((batch, 1, 1, length), "bool")]
    operands = *inputs[:3], ir.constant(head_dim**-0.5, "float32"), *inputs[3:]
    return ir.Graph(inputs, [ir.apply("attention", *operands, pattern=Pattern(is_causal=is_masked))]), []


def step(model: Callable[[], Any], arguments: argparse.Namespace) -> Traced:
    with selection.use_device(selection.REFERENCE):
        models.import_keras()
        from keras_gpubackend.src.variable import without_values

        with without_values():
            program, _ = models.step_of(model(), arguments).trace()
    return program.graph, program.invariant


def layer(name: str, *arguments: int) -> Traced:
    def model() -> Any:
        keras = models.import_keras()
        made = getattr(keras.layers, name)(*arguments, padding="same", activation="relu")
        return keras.Sequential([keras.Input((56, 56, 64)), made])

    return step(model, argparse.Namespace(batch_size=1, predict=True))


def benchmark(name: str) -> Traced:
    usual = argparse.Namespace(batch_size=None, predict=False)
    return step(lambda: models.load(f"benchmarks/{name}"), usual)


WORKLOADS = {
    "matmul": Workload(lambda: matmul("float32")),
    "matmul_float16": Workload(lambda: matmul("float16")),
    "matmul_float16_fast": Workload(lambda: matmul("float16"), math="fast"),
    "conv_3x3": Workload(lambda: layer("Conv2D", 64, 3)),
    "conv_1x1": Workload(lambda: layer("Conv2D", 128, 1)),
    "depthwise": Workload(lambda: layer("DepthwiseConv2D", 3), 3.0, 0.3),
    "attention": Workload(lambda: attention(64), 2.0, kind="attention"),
    "attention_masked": Workload(lambda: attention(32, is_masked=True), 2.0, kind="attention"),
    "convnet_train": Workload(lambda: benchmark("workloads.py:convnet_train")),
    "decode_float16": Workload(lambda: benchmark("decoding.py:float16"), 5.0, 0.11, kind="matvec"),
    "decode_int8": Workload(lambda: benchmark("decoding.py:int8"), 4.1, 0.08, kind="matvec"),
    "decode_int4": Workload(lambda: benchmark("decoding.py:int4"), 7.9, 0.35, kind="matvec"),
    "decode_int4_batch": Workload(lambda: benchmark("decoding.py:int4_batch"), 6.2, 0.35, kind="matvec"),
}


def faults(kernels: list[mali_compiler.Kernel], workload: Workload) -> list[str]:
    found = [f"{x.name} fails: {x.failure} ({x.listing})" for x in kernels if x.failure]
    found += [f"{x.name} spills ({x.listing})" for x in kernels if x.spills and not x.failure]
    main = main_kernel(kernels)
    if not main.name.startswith(workload.kind):
        found.append(f"the main kernel is {main.name}, not one for {workload.kind}")
    for what in ("instructions", "loads"):
        if getattr(main.loop, what) > (bound := getattr(workload, what)) * max(main.loop.multiply_adds, 1):
            found.append(f"the main loop has more than {bound} {what} for each multiply-add")
    return found


def main_kernel(kernels: list[mali_compiler.Kernel]) -> mali_compiler.Kernel:
    return max(kernels, key=lambda kernel: (kernel.loop.multiply_adds, kernel.loop.instructions))


def judge(gpu: str, name: str, workload: Workload, traced: Traced) -> bool:
    """Print a row of the table, and say whether all is well."""
    executable = compile(traced[0], limits.published(f"mali-{gpu}"), traced[1], Options(workload.math))
    kernels = mali_compiler.compile_for(gpu, [program_source([kernel]) for kernel in executable.kernels()])
    main, found = main_kernel(kernels), faults(kernels, workload)
    instructions, loads = (
        n / max(main.loop.multiply_adds, 1) for n in (main.loop.instructions, main.loop.loads)
    )
    figures = f"{len(kernels):7} {instructions:12.2f} {loads:6.3f} {main.registers:9} {main.occupancy:9.0%}"
    print(f"{gpu:5} {name:20} {figures}", *found, sep="\n    ", flush=True)
    return not found


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    models.add_arguments(parser, default="the built-in workloads")
    parser.add_argument("--gpu", choices=mali_compiler.GPUS, action="append", help="default: all")
    parser.add_argument("--only", choices=WORKLOADS, action="append", metavar="NAME", help="%(choices)s")
    arguments = parser.parse_args(argv)
    chosen = {name: WORKLOADS[name] for name in arguments.only or WORKLOADS}
    if arguments.model:
        unbounded = float("inf"), float("inf")
        chosen = {
            "model": Workload(lambda: step(lambda: models.load(arguments.model), arguments), *unbounded)
        }
    try:
        traced = {name: workload.trace() for name, workload in chosen.items()}
        print(f"{'GPU':5} {'workload':20} kernels instructions  loads registers occupancy")
        gpus = arguments.gpu or mali_compiler.GPUS
        return int(not all([judge(gpu, name, chosen[name], traced[name]) for gpu in gpus for name in chosen]))
    except (mali_compiler.Failure, OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
