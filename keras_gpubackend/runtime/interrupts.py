from keras_gpubackend.process import deferring_handlers  # noqa: F401
