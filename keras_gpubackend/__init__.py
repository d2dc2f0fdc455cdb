"""A Keras 3 backend for OpenCL and CUDA devices."""
