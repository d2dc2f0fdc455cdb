"""Write a model's prediction to one file, which runs without Keras."""

import argparse
import contextlib
from pathlib import Path

import keras_gpubackend
from keras_gpubackend.cli import models
from keras_gpubackend.exported import container
from keras_gpubackend.runtime import selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser, predicts=True)
    parser.add_argument("path", type=Path, help="the file to write")
    parser.add_argument("--profile", help="a device's id, such as mali-g610; default: the device in use")


def run(arguments: argparse.Namespace) -> int:
    if arguments.path.expanduser().resolve() == Path(arguments.model).expanduser().resolve():
        raise ValueError(f"{arguments.path} is the model itself. Give the exported file another name.")
    with selection.use_device(selection.REFERENCE) if arguments.profile else contextlib.nullcontext():
        step = models.step_of(models.load(arguments.model), arguments)
    try:
        keras_gpubackend.export(step.model, arguments.path, step.x, profile=arguments.profile)
    except OSError as error:
        raise ValueError(error) from None
    inputs = models.import_keras().tree.flatten(step.x)
    is_fixed = container.read(arguments.path.expanduser())[0].get("fixed_rows")
    shapes = ", ".join(
        f"{x.dtype} ({x.shape[0] if is_fixed else 'rows'}{''.join(f', {n}' for n in x.shape[1:])})"
        for x in inputs
    )
    megabytes = arguments.path.expanduser().stat().st_size / 1e6
    print(f"Wrote {arguments.path} ({megabytes:,.1f} MB). It takes {shapes}.")
    return 0
