"""Exports the fuzzer's random models: `python -m tests.onnx_export.fuzz FIRST_SEED COUNT`."""

import itertools
import os
import random
import sys
import warnings
from collections import Counter

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import keras_gpubackend  # noqa: F401 - It must come before Keras.
from keras_gpubackend.runtime.selection import use_device
from tests.fuzz import models, prelude
from tests.onnx_export.support import TOLERANCE, Exported


def largest_error(seed):
    """Return a model's dtype policy and its error at two shapes, or None if it cannot predict."""
    names = prelude.names()
    source = models.program(random.Random(seed), most_calls=1, is_large=False)
    definition, _, calls = source.partition("\nfor call, (B, T) in enumerate(")
    with use_device("reference"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(definition, names)
        [(batch, length)], draw = eval(calls.partition("):")[0]), calls.splitlines()[1].partition("=")[2]
        model, inputs = names["model"], []
        shape = (*model.input_shape, None)
        for call, more in enumerate((0, 3)):
            sizes = {"B": shape[0] or batch + more, "T": shape[1] or length + more, "call": call}
            inputs.append(eval(draw, names | sizes).numpy())
            try:
                model.predict_on_batch(inputs[-1])
            except (ValueError, IndexError):  # A mask may not fit a layer, or a sequence be too short.
                return None
        return model.dtype_policy.name, max(map(Exported(model).error, inputs))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    outcomes, worst = Counter(), Counter()
    for seed in itertools.takewhile(lambda _: outcomes.total() < count, itertools.count(first)):
        try:
            found = largest_error(seed)
        except ValueError as refusal:
            outcomes["refused"] += 1
            print(seed, refusal)
            continue
        if found is None:
            continue
        policy, error = found
        outcomes[policy, "within" if error <= TOLERANCE else "beyond"] += 1
        worst[policy] = max(worst[policy], error)
        if error > TOLERANCE:
            print(seed, policy, f"{error:.2g}")
    print(dict(outcomes), {policy: f"{error:.2g}" for policy, error in worst.items()})
