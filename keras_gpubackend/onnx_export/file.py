"""Names the nodes of a graph, and writes it as an ONNX file."""

import glob
import itertools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from keras_gpubackend import files
from keras_gpubackend.ir.open_sizes import formula
from keras_gpubackend.onnx_export.graph import Graph, Node, Variable, identity_of

MAX_INLINE_BYTES = 2**31 - 2**26  # Protobuf ends at 2 GiB. This leaves room for the nodes.
MIN_EXTERNAL_BYTES = 2**10  # Readers need the small constants, such as shapes, before they load the data.
ALIGNMENT = 2**12  # Readers can map a tensor that starts on a page.


def write(path: Path, graph: Graph, opset: int, name: str, names: Sequence[str], version: str) -> None:
    """Replace `path` atomically. Weights that do not fit go into a file beside it, which is written first.

    `names` are those of the inputs and then of the outputs, and `version` is this package's.
    """
    serializer = _Serializer(zip([*graph.inputs, *graph.outputs], names, strict=True))
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(
        serializer.graph(graph, name),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="keras-gpubackend",
        producer_version=version,
    )
    constants, external = dict(serializer.constants.values()), {}
    if sum(x.nbytes for x in constants.values()) > MAX_INLINE_BYTES:
        external = {key: x for key, x in constants.items() if x.nbytes >= MIN_EXTERNAL_BYTES}
    for key, x in constants.items():
        if key not in external:
            model.graph.initializer.append(numpy_helper.from_array(x, key))
    obsolete = _data_files(path)
    with files.reporting(path):
        if external:
            obsolete.discard(_write_data(path, external, model.graph))
        files.write(path, [model.SerializeToString()])
    for old in obsolete:
        with suppress(OSError):
            old.unlink()


def _write_data(path: Path, constants: dict[str, np.ndarray], graph: onnx.GraphProto) -> Path:
    """The name has the data's checksum, so that a model which is being replaced keeps its own weights."""

    def parts() -> Iterator[Any]:
        for x in constants.values():
            yield np.ascontiguousarray(x).reshape(-1).view(np.uint8).data
            yield bytes(-x.nbytes % ALIGNMENT)

    checksum, offset = 0, 0
    for part in parts():
        checksum = zlib.crc32(part, checksum)
    data = path.with_name(f"{path.name}.{checksum:08x}.data")
    files.write(data, parts())
    for name, x in constants.items():
        tensor = graph.initializer.add(name=name, dims=x.shape, data_location=onnx.TensorProto.EXTERNAL)
        tensor.data_type = helper.np_dtype_to_tensor_dtype(x.dtype)
        for key, value in {"location": data.name, "offset": offset, "length": x.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        offset += x.nbytes + -x.nbytes % ALIGNMENT
    return data


def _data_files(path: Path) -> set[Path]:
    """Return the files of weights that `write` made for the model which is now at `path`."""
    candidates = set(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data"))
    model = path.read_bytes() if candidates and path.is_file() else b""
    return {data for data in candidates if data.name.encode() in model}


class _Serializer:
    def __init__(self, names: Any) -> None:
        self.constants: dict[Any, tuple[str, np.ndarray]] = {}
        self._names: dict[Variable, str] = {}
        self._taken = {""}
        self._counters: dict[str, Iterator[int]] = {}
        for x, name in names:
            self._names[x] = self._unique(name)

    def graph(self, graph: Graph, name: str) -> onnx.GraphProto:
        for x in graph.inputs:
            self._names[x] = self._names.get(x) or self._unique(f"{name}/input")
        copies = set()
        for y in graph.outputs:  # An output needs no copy if it can give its name to a node's result.
            assert y.node
            [x] = y.node.inputs
            self._names[y] = self._names.get(y) or self._unique(f"{name}/output")
            if isinstance(x, Variable) and x not in self._names and x.node in graph.nodes:
                self._names[x] = self._names[y]
                copies.add(y.node)
        nodes = [self._node(node) for node in graph.nodes if node not in copies]
        inputs, outputs = (list(map(self._declared, xs)) for xs in (graph.inputs, graph.outputs))
        return helper.make_graph(nodes, name, inputs, outputs)

    def _node(self, node: Node) -> onnx.NodeProto:
        name = self._unique(f"{node.origin}/{node.op}".lstrip("/"))
        for number, y in enumerate(node.outputs):
            if y not in self._names:
                self._names[y] = self._unique(f"{name}:{number}")
        attributes = {key: self._attribute(x, f"{name}/{key}") for key, x in node.attributes.items()}
        inputs = [self._operand(x, f"{name}/{number}") for number, x in enumerate(node.inputs)]
        return helper.make_node(node.op, inputs, [self._names[y] for y in node.outputs], name, **attributes)

    def _attribute(self, x: Any, name: str) -> Any:
        if isinstance(x, np.dtype):
            return helper.np_dtype_to_tensor_dtype(x)
        return self.graph(x, name) if isinstance(x, Graph) else x

    def _operand(self, x: Any, name: str) -> str:
        if not isinstance(x, np.ndarray):
            return "" if x is None else self._names[x]
        if (key := identity_of(x)) not in self.constants:
            self.constants[key] = self._unique(name), x
        return self.constants[key][0]

    def _declared(self, x: Variable) -> onnx.ValueInfoProto:
        assert x.shape is not None
        shape = [None if isinstance(n, tuple) else n for n in map(formula, x.shape)]
        return helper.make_tensor_value_info(self._names[x], helper.np_dtype_to_tensor_dtype(x.dtype), shape)

    def _unique(self, wanted: str) -> str:
        name, counter = wanted, self._counters.setdefault(wanted, itertools.count(1))
        while name in self._taken:
            name = f"{wanted}_{next(counter)}"
        self._taken.add(name)
        return name
