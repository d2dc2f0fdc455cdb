"""Writes a traced graph as an ONNX file. This package needs the `onnx` package, and does not import Keras.

`translation` walks the graph and applies the rows of `operators`, `fusion` merges neighbouring nodes, and
`file` serializes them. Sizes that are open (`ir.open_sizes`) are computed in the file, from its inputs.
"""
