"""`model.export()`, which writes ONNX. Only other frameworks can write Keras's other formats."""

import importlib.util
import os
from typing import Any, NoReturn


def export(
    model: Any,
    filepath: str | os.PathLike[str],
    format: str = "tf_saved_model",
    verbose: bool | None = None,
    input_signature: Any = None,
    **kwargs: Any,
) -> None:
    """Write the model's prediction to a file for another runtime.

    Args:
        filepath: The file to write.
        format: It must be "onnx" on this backend. See also `keras_gpubackend.export`.
        verbose: Whether to print a line when the file is written. The default is to print it.
        input_signature: A list with an entry for each argument of the model, which may be nested. A
            `keras.InputSpec` gives a shape, in which None is an open axis. A tensor stands for its shape,
            with an open batch. The default is the model's own inputs.
        kwargs: `opset_version` is the version of ONNX's operator set, from 13 on. The default is 18,
            or 19 for a model that uses float8.
    """
    if format != "onnx":
        refuse(format)
    if not importlib.util.find_spec("onnx"):
        raise ImportError("ONNX export needs the onnx package. Install it with: pip install onnx")
    from keras.src.utils import io_utils  # Keras imports this module before its own utilities.

    from keras_gpubackend.src import onnx_model

    onnx_model.write(model, filepath, input_signature, **kwargs)
    if verbose or verbose is None:
        io_utils.print_msg(f"Saved artifact at '{filepath}'.")


def refuse(format: str) -> NoReturn:
    raise NotImplementedError(
        f"This backend cannot export the format {format!r}. Call model.export(path, format='onnx'). "
        "ONNX Runtime and OpenVINO read that file. To convert it to LiteRT and a SavedModel, install onnx2tf "
        "in an environment of its own, and run: onnx2tf -i model.onnx -osd -kat INPUT_NAME. "
        "For a file that runs on a GPU without Keras, call keras_gpubackend.export(model, path)."
    )


class SavedModelExportArchive:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse("tf_saved_model")
