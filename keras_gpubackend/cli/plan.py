"""Say what one step of a model would cost on a device, without running it, or describe a .kgpu file."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from keras_gpubackend.cli import description, models
from keras_gpubackend.compiler import compile, fitting
from keras_gpubackend.engine import measure
from keras_gpubackend.engine.program import current_options
from keras_gpubackend.errors import DeviceError
from keras_gpubackend.exported import container
from keras_gpubackend.files import expanded, write
from keras_gpubackend.ir import Graph
from keras_gpubackend.runtime import limits, selection, settings
from keras_gpubackend.runtime.build.library import SUFFIXES, program_source
from keras_gpubackend.runtime.launch.gate import charged_work, count_chunks
from keras_gpubackend.target.executable import Executable, Launch, executed
from keras_gpubackend.target.profile import DeviceProfile

ROWS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument(
        "--profile", help="a device's id, such as mali-g610, or a board's; default: the device in use"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as a JSON object")
    parser.add_argument(
        "--dump", type=Path, metavar="DIR", help="write each pass's graph and each kernel here"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.model.lower().endswith(".kgpu"):
        return _describe(arguments)
    profile, files = chosen_profile(arguments.profile), dict[str, str]()
    with contextlib.redirect_stdout(sys.stderr), selection.use_device(selection.REFERENCE):
        models.import_keras()
        from keras_gpubackend.src.variable import without_values

        with without_values():
            step = models.step_of(models.load(arguments.model), arguments)
            program, _ = step.trace()

    def observe(name: str, graph: object) -> None:
        if arguments.dump:
            files[f"{len(files):02}-{name}.txt"] = f"{graph}\n"

    options = current_options(profile)._replace(observe=observe, recipes=True, donations=program.donations)
    executable = compile(program.graph, profile, program.invariant, options)
    profile = dataclasses.replace(profile, memory_bytes=options.memory)
    peak = executable.peak_bytes(fitting.input_bytes(program.graph))
    figures = costs(executable, profile) | {"peak_bytes": peak, "fits": peak <= profile.memory_bytes}
    if arguments.dump:
        files |= {
            kernel.name + SUFFIXES[profile.api]: program_source([kernel]) for kernel in executable.kernels()
        }
        each = executed(executable.main.steps)
        files["launches.txt"] = "".join(map(_line, each))
        files["launches.json"] = json.dumps([_described(*counted) for counted in each])
        _write(arguments.dump, files)
    if arguments.json:
        print(json.dumps({"step": step.kind, "device": profile.title, **figures}, indent=2))
    else:
        by_layer = executable
        if any(launch.kernel.name.startswith("chain") for launch in executable.main.launches()):
            by_layer = compile(program.graph, profile, program.invariant, options._replace(chains=False))
        _print(step.kind, figures, executed(by_layer.main.steps), profile)
        _print_memory(program.graph, executable, profile)
    return 0


def _describe(arguments: argparse.Namespace) -> int:
    if arguments.profile or arguments.dump or arguments.batch_size or arguments.length:
        raise ValueError("An exported file is already compiled. Leave out every option but --json.")
    if not (path := Path(arguments.model).expanduser()).is_file():
        raise ValueError(f"There is no file {path}. Give a file that `export` wrote.")
    header, blobs = container.read(path)
    with container.checking(path):
        about = {"device": header["device"], "api": header["api"]}
        about |= {side: description.arrays(header, side) for side in ("arguments", "results")}
        profiles = map(limits.published, limits.known_devices())
        profile = next((x for x in profiles if (x.title, x.api) == (about["device"], about["api"])), None)
        uses = [{"rows": variant["rows"]} for variant in header["variants"]]
        if generator := header.get("generator"):
            uses = [dict(zip(("stage", "capacity", "chunk"), stage)) for stage in generator["stages"]]
            about["max_length"] = generator["length"] or max(dict(generator["cache_bytes"]))
            about["tokenizer"] = generator["tokenizer"]["library"]
        about["variants"] = [
            use
            | costs(Executable.from_json(expanded(blobs[variant["executable"]].tobytes())), profile)
            | {"peak_bytes": variant["needs"]["memory_bytes"]}
            for use, variant in zip(uses, header["variants"], strict=True)
        ]
    if arguments.json:
        print(json.dumps(about, indent=2))
    else:
        _print_file(about)
    return 0


def _print_file(about: dict[str, Any]) -> None:
    print(f"It holds {about['api']} kernels for {about['device']}.")
    if "tokenizer" in about:
        print("It is a language model for keras_gpubackend.stream, which takes a prompt and gives text.")
        print(f"It has room for {about['max_length']:,} tokens, and needs the package {about['tokenizer']}.")
    else:
        print(f"It takes {description.as_text(about['arguments'])}.")
        print(f"It gives {description.as_text(about['results'])}.")
    print(f"\n{'Launches':>9} {'MFLOP':>11} {'MB moved':>9} {'MB held':>9} {'Least ms':>9}  For")
    for x in about["variants"]:
        sizes = f"{x['flops'] / 1e6:11,.1f} {x['bytes_moved'] / 1e6:9.1f} {x['peak_bytes'] / 1e6:9.1f}"
        floor = f"{x['floor_ms']:9.2f}" if "floor_ms" in x else f"{'unknown':>9}"
        print(f"{x['launches']:9,} {sizes} {floor}  {_use_of(x)}")


def _use_of(variant: dict[str, Any]) -> str:
    if "stage" not in variant:
        return f"a batch of {variant['rows']}" if variant["rows"] else "one call"
    chunk = f" of {variant['chunk']} tokens" if variant["chunk"] else ""
    return f"{variant['stage']}{chunk}, cache of {variant['capacity']}"


def chosen_profile(name: str | None) -> DeviceProfile:
    if name := name or settings.profile():
        return limits.published(limits.known_device(name))
    if not (found := next(iter(selection.candidates(settings.device())), None)):
        raise ValueError(
            f"There is no device to plan for. Give --profile: {', '.join(limits.known_devices())}."
        )
    try:
        device = selection.open_device(found.label)
        assert device
        return dataclasses.replace(found.driver.profile, measured=measure.rates(device))
    except DeviceError as error:
        print(f"The rates are estimates, since the device could not be measured: {error}", file=sys.stderr)
        return found.driver.profile


def costs(executable: Executable, profile: DeviceProfile | None) -> dict[str, Any]:
    """The figures are for steps after the first, which has done what depends only on frozen weights."""
    each = executed(executable.main.steps)
    figures: dict[str, Any] = {
        "launches": sum(
            times
            * (count_chunks(x.kernel.group, x.items, charged_work(x, profile), profile) if profile else 1)
            for x, times in each
        ),
        "kernels": len(executable.kernels()),
        "flops": sum(x.work * times for x, times in each),
        "matrix_unit_flops": sum(x.work * times for x, times in each if x.uses_matrix_units),
        "bytes_moved": sum(x.bytes_moved * times for x, times in each),
    }
    if profile:
        rates = dataclasses.replace(profile.rates, matrix_flops=profile.peak.matrix_flops)
        figures["floor_ms"] = 1e3 * sum(x.least_seconds(rates) * times for x, times in each if x.items)
    return figures


def _print(
    kind: str, figures: dict[str, Any], each: list[tuple[Launch, int]], profile: DeviceProfile
) -> None:
    print(f"One {kind} step for {profile.title}, as planned; nothing was run.")
    print(f"{figures['launches']:,} launches of {figures['kernels']:,} kernels.")
    print(f"{figures['flops'] / 1e9:,.2f} GFLOP, and {figures['bytes_moved'] / 1e6:,.1f} MB moved.")
    if figures["matrix_unit_flops"]:
        print(f"{figures['matrix_unit_flops'] / 1e9:,.2f} GFLOP of them run on matrix units.")
    source = "measured" if profile.measured else "theoretical"
    print(f"It takes at least {figures['floor_ms']:,.2f} ms at the {source} rates: {profile.rates}.")
    moved, work = Counter[str](), Counter[str]()
    for launch, times in each:
        layer = launch.origin.split(", ")[0] or "(none)"
        moved[layer] += launch.bytes_moved * times
        work[layer] += launch.work * times
    print(f"\n{'MB moved':>10} {'GFLOP':>10}  Layer")
    for layer, count in moved.most_common(ROWS):
        print(f"{count / 1e6:10.2f} {work[layer] / 1e9:10.3f}  {layer}")


def _print_memory(graph: Graph, executable: Executable, profile: DeviceProfile) -> None:
    peak, limit = executable.peak_bytes(fitting.input_bytes(graph)), profile.memory_bytes
    verdict = "fits in" if peak <= limit else "DOES NOT FIT in"
    print(f"\nIt needs {peak / 1e6:,.1f} MB of memory, and {verdict} the {limit / 1e6:,.0f} MB available.")
    if peak > limit:
        print(fitting.too_large(graph, executable, limit, profile.title))
    elif remedy := fitting.remedy(graph, executable):
        print(remedy)
    print(f"\n{'MB held':>10}  Layer, at the peak")
    for layer, count in fitting.by_layer(graph, executable).most_common(ROWS):
        print(f"{count / 1e6:10.2f}  {layer}")


def _line(counted: tuple[Launch, int]) -> str:
    x, times = counted
    return f"{times} x {x.kernel.name}: {x.items} items, {x.work} flops, {x.bytes_moved} bytes; {x.origin}\n"


def _described(launch: Launch, times: int) -> dict[str, Any]:
    """Return all that a tool needs to estimate a launch from its kernel's machine code."""
    kernel, gemm = launch.kernel, None
    if launch.recipe:
        node = launch.recipe.group.anchor
        (splits, _, m, n), (_, runs, run, _), tiling = (
            node.outputs[0].shape,
            node.inputs[1].shape,
            node.params["tiling"],
        )
        right_bytes = sum(x.nbytes for x in node.inputs[1::2]) // node.inputs[1].shape[0]
        gemm = {"m": m, "n": n, "k": runs * run, "splits": splits, "right_bytes": right_bytes}
        gemm |= {name: getattr(tiling, name, None) for name in ("block_m", "block_n")}
    arguments = [(kind, 0 if kind == "buffer" else x) for kind, x in zip(kernel.parameters, launch.arguments)]
    sizes = {"items": launch.items, "group": kernel.group, "local_bytes": kernel.local_bytes}
    work = {"flops": launch.work, "bytes": launch.bytes_moved, "gemm": gemm}
    return {
        "kernel": kernel.name,
        "times": times,
        "origin": launch.origin,
        **sizes,
        **work,
        "arguments": arguments,
    }


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        folder.expanduser().mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write(folder.expanduser() / name, [text.encode()], is_durable=False)
    except OSError as error:
        raise ValueError(f"Cannot write to {folder}: {error}. Give --dump another folder.") from None
