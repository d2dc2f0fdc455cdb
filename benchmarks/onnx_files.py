"""Our ONNX files beside tf2onnx's on ONNX Runtime, and what other readers make of ours.

    python benchmarks/onnx_files.py OURS_PYTHON

Run it with a Python that has keras, tensorflow, tf2onnx, onnxruntime, openvino and opencv-python. OURS_PYTHON
has this project with its extra `onnx`. Our file has an open batch, and tf2onnx's a fixed one. The two files
answer in turns, and a time is the best of the rounds' medians. An error is relative to TensorFlow's result.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

ROUNDS = 5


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
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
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


def milliseconds(path, batch):
    """Each round has a new session, because the threads of an idle one would spin beside the other's."""
    predict, times = on_onnx_runtime(path), []
    while len(times) < 5 or sum(times) < 1.5:
        times.append(timeit.timeit(lambda: predict(batch), number=1))
    return 1e3 * statistics.median(times)


def compare(folder, batch, expected):
    files = folder / "ours.onnx", folder / "theirs.onnx"
    ours, theirs = np.min([[milliseconds(file, batch) for file in files] for _ in range(ROUNDS)], axis=0)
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
