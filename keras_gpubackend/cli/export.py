"""Write a model's prediction to one file, which runs without Keras. A path that ends in .onnx gets ONNX."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import keras_gpubackend
from keras_gpubackend.cli import description, models
from keras_gpubackend.exported import container
from keras_gpubackend.runtime import selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser, predicts=True)
    parser.add_argument("path", type=Path, help="the file to write")
    parser.add_argument("--profile", help="a device's id, such as mali-g610; default: the device in use")


def run(arguments: argparse.Namespace) -> int:
    path = arguments.path.expanduser()
    if path.resolve() == Path(arguments.model).expanduser().resolve():
        raise ValueError(f"{arguments.path} is the model itself. Give the exported file another name.")
    try:
        inputs = (_write_onnx if path.suffix.lower() == ".onnx" else _write_kernels)(path, arguments)
    except OSError as error:
        raise ValueError(error) from None
    megabytes = path.stat().st_size / 1e6
    print(f"Wrote {arguments.path} ({megabytes:,.1f} MB). It takes {description.as_text(inputs)}.")
    return 0


def _write_kernels(path: Path, arguments: argparse.Namespace) -> list[description.Array]:
    with selection.use_device(selection.REFERENCE) if arguments.profile else contextlib.nullcontext():
        step = models.step_of(models.load(arguments.model), arguments)
    keras_gpubackend.export(step.model, path, step.x, profile=arguments.profile)
    return description.arrays(container.read(path)[0], "arguments")


def _write_onnx(path: Path, arguments: argparse.Namespace) -> list[description.Array]:
    """An axis stays open unless --batch-size or --length fixes it."""
    if arguments.profile:
        raise ValueError("An ONNX file is for no device in particular. Leave out --profile.")
    try:
        import onnx
    except ImportError:
        raise ValueError("ONNX export needs the onnx package. Install it with: pip install onnx") from None
    keras = models.import_keras()

    def spec_of(x: Any) -> Any:
        shape = [n or (arguments.length if axis else arguments.batch_size) for axis, n in enumerate(x.shape)]
        return keras.InputSpec(x.dtype, shape)

    with selection.use_device(selection.REFERENCE):
        loaded = models.load(arguments.model)
        model = loaded if isinstance(loaded, keras.Model) else loaded.model
        signature = [keras.tree.map_structure(spec_of, models.inputs_of(model))]
        model.export(path, format="onnx", verbose=False, input_signature=signature)
    types = {x.name: x.type.tensor_type for x in onnx.load(path, load_external_data=False).graph.input}
    return [
        {
            "name": name,
            "dtype": onnx.helper.tensor_dtype_to_np_dtype(x.elem_type).name,
            "shape": [n.dim_param or n.dim_value for n in x.shape.dim],
        }
        for name, x in types.items()
    ]
