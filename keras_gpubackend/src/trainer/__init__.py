"""`fit`, `evaluate` and `predict`."""

from keras_gpubackend.src.trainer.loops import Trainer

__all__ = ["Trainer"]
