"""Train one model on several devices, one process for each.

    KERAS_BACKEND=gpubackend mpirun -n 4 python examples/distributed.py

Without mpirun it runs in one process, with the same result. Run it again after a crash, and it resumes.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers


def stripes(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy images of stripes in four directions. A seed gives every rank the same data."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 4, rows)
    angles, (down, across) = labels[:, None, None] * np.pi / 4, np.mgrid[:16, :16]
    images = np.sin(down * np.sin(angles) + across * np.cos(angles) + rng.uniform(0, 7, angles.shape))
    return rng.normal(images, 1)[..., None].astype("float32"), labels


def main() -> None:
    parser = argparse.ArgumentParser(description="Train one model on several devices.")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("stripes"), help="for the backup and the model")
    args = parser.parse_args()

    keras.distribution.initialize()
    keras.distribution.set_distribution(distribution := keras.distribution.DataParallel())
    keras.utils.set_random_seed(0)

    model = keras.Sequential(
        [
            keras.Input((16, 16, 1)),
            layers.Conv2D(16, 5, use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.GlobalAveragePooling2D(),
            layers.Dense(4, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    backup = keras.callbacks.BackupAndRestore(args.folder / "backup", double_checkpoint=True)
    # 64 is the global batch: each of four ranks computes 16 rows of it.
    model.fit(*stripes(args.rows, seed=0), batch_size=64, epochs=args.epochs, callbacks=[backup])
    _, accuracy = model.evaluate(*stripes(args.rows // 5, seed=1), verbose=0)  # Every rank takes part.

    if distribution.data_shard_id == 0:
        model.save(args.folder / "model.keras")
        print(f"Test accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    main()
