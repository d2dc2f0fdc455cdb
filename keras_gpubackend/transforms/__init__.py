"""Tracing, gradients and vectorising: functions from functions to functions."""

# Imported for its effect: the gradients of loops and branches are made of the other gradients, so they join
# the table last.
from keras_gpubackend.transforms import control  # noqa: F401
