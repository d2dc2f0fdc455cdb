"""Runs exported files in a Python that cannot import Keras or what comes with it: `bare.py FOLDER`.

For each NAME.kgpu there is a NAME.pkl with a list of calls' arguments. Their results go to NAME.out.
"""

import pickle
import sys
from pathlib import Path

ABSENT = ("keras", "h5py", "optree", "ml_dtypes", "rich", "jax", "keras_gpubackend.compiler")

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(ABSENT))
    import keras_gpubackend

    for path in sorted(Path(sys.argv[1]).glob("*.kgpu")):
        function = keras_gpubackend.load(path)
        calls = pickle.loads(path.with_suffix(".pkl").read_bytes())
        is_text = type(function).__name__ == "LanguageModel"
        results = [list(keras_gpubackend.stream(function, *xs)) if is_text else function(*xs) for xs in calls]
        path.with_suffix(".out").write_bytes(pickle.dumps(results))
