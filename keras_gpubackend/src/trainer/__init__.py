"""`fit`, `evaluate` and `predict`."""

from keras.src.trainers.trainer import Trainer

__all__ = ["Trainer"]
