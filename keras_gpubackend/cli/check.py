"""Run one step of a model on the device and on the reference, and give the largest error of each layer."""

import argparse

from keras_gpubackend.cli import models
from keras_gpubackend.core import array
from keras_gpubackend.process import environment_variable
from keras_gpubackend.reference import check
from keras_gpubackend.runtime import settings

STEP_TOLERANCE = 1e-3
DISAGREES = "Each kernel is right, but the step's results differ. Please report this with the model."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.epilog = "The exit status is 0 if they agree, and 1 if not."


def run(arguments: argparse.Namespace) -> int:
    device, step = models.device_with_kernels(), models.step_of(models.load(arguments.model), arguments)
    program, inputs = step.trace()
    findings: list[check.Finding] = []
    token = check.report.set(findings.append)
    try:
        with environment_variable("GPUBACKEND_CHECK", "reference"):
            outputs = [y.numpy() for y in array.run(program, inputs)]
    finally:
        check.report.reset(token)
    print(f"One {step.kind} step on {device}, compared with NumPy.\n\n{'Error':>9}         Layer")
    layers: dict[str, list[check.Finding]] = {}
    for finding in findings:
        for layer in finding.layers or ["(none)"]:
            layers.setdefault(layer, []).append(finding)
    for layer, own in layers.items():
        print(_row(max(x.error for x in own), not any(x.fault for x in own), layer))
    tolerance = max(STEP_TOLERANCE, settings.tolerance())
    error, agrees = check.compare_whole(program.graph, [x.numpy() for x in inputs], outputs, tolerance)
    print(_row(error, agrees, "(the whole step)"))
    faults = [finding.fault for finding in findings if finding.fault]
    print("", faults[0] if faults else "They agree." if agrees else DISAGREES, sep="\n")
    return int(bool(faults) or not agrees)


def _row(error: float, is_right: bool, name: str) -> str:
    return f"{error:9.1e}  {'ok   ' if is_right else 'WRONG'}  {name}"
