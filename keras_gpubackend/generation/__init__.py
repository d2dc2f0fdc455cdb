"""The host's loop of text generation. It imports no Keras, so a model and an exported file share it."""
