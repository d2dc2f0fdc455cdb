"""Compiling for a device with only the skeletons that are right on it."""

from collections.abc import Collection

from keras_gpubackend.codegen.target import Options
from keras_gpubackend.compiler import families, tensor_cores
from keras_gpubackend.compiler.passes import compile
from keras_gpubackend.ir import Graph
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.executable import Executable


def compile_tested(graph: Graph, device: Device, invariant: Collection[int], options: Options) -> Executable:
    families.decide(device)
    tensor_cores.decide(device, graph)
    return compile(graph, device.profile, invariant, options)
