"""Our ONNX files beside tf2onnx's on ONNX Runtime, and what other readers make of ours.

    python benchmarks/onnx_files.py OURS_PYTHON

Run it with a Python that has keras, tensorflow, tf2onnx, onnxruntime, openvino and opencv-python. OURS_PYTHON
has this project with its extra `onnx`. Our file has an open batch, and tf2onnx's a fixed one. The two files
answer in turns on one thread, and a time is a median. An error is relative to TensorFlow's result.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SECONDS = 15  # For both files of a model.


def convert(work, ours_python, folder):
    """Write both files, and return a batch with its result."""
    import tensorflow as tf
    import tf2onnx

    model, batch = work.model, work.x[: work.batch_size]
    for layer in model.layers:  # With its initial statistics, a model gives all classes the same score.
        if hasattr(layer, "momentum"):
            layer.momentum = 0.0
    model(work.x[-8:], training=True)
    signature = [tf.TensorSpec(batch.shape, batch.dtype)]
    call = tf.function(lambda x: model(x, training=False), input_signature=signature)
    tf2onnx.convert.from_function(call, signature, output_path=str(folder / "theirs.onnx"))
    model.save(folder / "model.keras")
    command = [ours_python, "-m", "keras_gpubackend", "export", folder / "model.keras", folder / "ours.onnx"]
    subprocess.run(command, check=True, env=os.environ | {"KERAS_BACKEND": "gpubackend"})
    return batch, call(batch).numpy()


def on_onnx_runtime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # The threads of one session would spin during the other's calls.
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def on_openvino(path):
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda x: model(x)[0]


def on_opencv(path):
    import cv2

    net = cv2.dnn.readNetFromONNX(str(path))

    def predict(x):
        net.setInput(x)
        return net.forward()

    return predict


def milliseconds(predict, batch):
    start = time.thread_time()
    predict(batch)
    return 1e3 * (time.thread_time() - start)


def compare(folder, batch, expected):
    files, times = [on_onnx_runtime(folder / name) for name in ("ours.onnx", "theirs.onnx")], []
    while np.sum(times) < 1e3 * SECONDS:
        times.append([milliseconds(file, batch) for file in files])
    ours, theirs = np.median(times, axis=0)
    print(f"  ours {ours:.2f} ms, tf2onnx's {theirs:.2f} ms, ratio {ours / theirs:.2f}")
    for reader in (on_onnx_runtime, on_openvino, on_opencv):
        error = np.linalg.norm(reader(folder / "ours.onnx")(batch) - expected) / np.linalg.norm(expected)
        print(f"  error {reader.__name__.replace('_', ' ')}: {error:.1e}")


def main(ours_python):
    os.environ.update(KERAS_BACKEND="tensorflow", ORT_DISABLE_TELEMETRY="1")
    sys.modules["openvino_telemetry"] = None  # Neither reader is to report its use over the network.
    import workloads

    for workload in (workloads.mobilenet_predict, workloads.resnet50_predict):
        with tempfile.TemporaryDirectory() as folder:
            print(workload.__name__)
            compare(Path(folder), *convert(workload(), ours_python, Path(folder)))


if __name__ == "__main__":
    main(*sys.argv[1:])
