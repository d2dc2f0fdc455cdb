"""Function transformations: compilation, vjp, vmap and structured control flow."""

# This import registers the vjp rules of loops and branches, which are built on the other rules.
from keras_gpubackend.transforms import control  # noqa: F401
