"""A loaded file: a function from NumPy arrays to NumPy arrays."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend import files
from keras_gpubackend.errors import DeviceError, ProfileChanged
from keras_gpubackend.exported import container, structure
from keras_gpubackend.ir import Type, dtypes
from keras_gpubackend.runtime import selection, settings
from keras_gpubackend.runtime.build.cache import digest
from keras_gpubackend.runtime.device import Buffer, Device
from keras_gpubackend.runtime.execution import known_answers
from keras_gpubackend.runtime.execution.loaded_executable import LoadedExecutable
from keras_gpubackend.target.executable import Executable


class Variant(NamedTuple):
    """The function for arguments of one set of shapes. Its executable and its other inputs are blobs."""

    rows: int | None  # Of a model's batch.
    needs: dict[str, Any]  # The minimum values that a device's profile must have, by field name.
    executable: int
    arguments: list[Type]
    inputs: list[int | None]  # Those after the arguments; None for one that is never read.
    results: list[Type]
    writes: list[int]  # For each output after the results, the blob that it replaces.


class Function:
    def __init__(self, path: Path, header: dict[str, Any], blobs: container.Blobs) -> None:
        self._path, self._header, self._blobs = path, header, blobs
        with container.checking(path):
            api, made_for = str(header["api"]), header["device"]
        self._device = device = _device_for(path, api, made_for)
        with container.checking(path):
            variants = [Variant(**fields) for fields in header["variants"]]
            # A board may have the memory for a small batch only.
            self._variants = [variant for variant in variants if not any(_unmet_needs(variant, device))]
            self._is_model = variants[0].rows is not None
            self._takes_any_rows = self._is_model and not header.get("fixed_rows")
            packed = {*header.get("self_test", ()), *(variant.executable for variant in variants)}
            used = {n for variant in variants for n in (*variant.inputs, *variant.writes) if n is not None}
            if not packed | used <= set(range(len(blobs))) or not {"arguments", "results"} <= header.keys():
                raise ValueError("its header lacks a part")
        # All other blobs of a step go to the device, so that after one call `save` needs the file no more.
        self._packed = {number: blobs[number].tobytes() for number in packed}
        if not self._variants:
            needs = ", ".join(_unmet_needs(variants[0], device))
            raise DeviceError(
                f"{path} was made for {made_for}, and needs {needs} on {device}. "
                "Export it again for this device."
            )
        self._buffers: dict[int | None, Buffer] = {}
        self._loaded: dict[int, LoadedExecutable] = {}

    def __call__(self, *arguments: Any) -> Any:
        """A model takes its inputs as `predict` does, or one by one."""
        given, name = arguments, "arguments"
        if self._is_model:
            given, name = arguments[0] if len(arguments) == 1 else arguments, "x"
        found = sorted(structure.leaves(self._header["arguments"], given, name), key=lambda leaf: leaf[0])
        arrays = [
            self._checked(x, name, *type_) for (_, name, x), type_ in zip(found, self._variants[0].arguments)
        ]
        results = self._predict(arrays) if self._takes_any_rows else self._run(self._variants[0], arrays)
        return structure.filled(self._header["results"], results)

    def build(self) -> None:
        """Build the kernels for every number of rows, and upload the weights, so that no later call waits."""
        with self._device.running():
            for variant in self._variants:
                if variant.executable not in self._loaded:
                    self._prepare(variant)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file again, with its variables as they now are."""
        with self._device.running():
            buffers = self._buffers.copy()

        def blob(number: int) -> np.ndarray:
            if buffer := buffers.get(number):
                return self._device.download(buffer, self._blobs.places[number][1:], np.dtype(np.uint8))
            packed = self._packed.get(number)
            return self._blobs[number] if packed is None else np.frombuffer(packed, np.uint8)

        container.write(path, self._header, list(map(blob, range(len(self._blobs)))))

    def _checked(self, x: Any, name: str, shape: Sequence[int], dtype: str) -> np.ndarray:
        array, free = np.asarray(x), int(self._takes_any_rows)
        if array.ndim != len(shape) or array.shape[free:] != tuple(shape[free:]):
            wanted = f"({', '.join(map(str, ['rows'] * free + list(shape[free:])))})"
            raise ValueError(
                f"{name} has shape {array.shape}, but {self._path} takes {wanted}. "
                "Reshape it, or export for that shape."
            )
        # As in Keras, 64 bits narrow to 32, and Python's numbers have no dtype of their own.
        kind, is_wide = np.dtype(dtype).kind, array.itemsize == 8 and np.dtype(dtype).itemsize == 4
        is_python = not hasattr(x, "dtype") and array.dtype.kind in {"f": "iuf", "u": "iu"}.get(kind, kind)
        if not (array.dtype.name == dtype or (is_wide and array.dtype.kind == kind) or is_python):
            raise ValueError(
                f"{name} has dtype {array.dtype}, but {self._path} takes {dtype}. "
                f"Convert it with .astype({dtype!r})."
            )
        converted = array.astype(dtypes.NUMPY[dtype], copy=False)
        if kind in "iu" and converted is not array and not np.array_equal(converted, array):
            raise ValueError(f"{name} has values that do not fit {dtype}, which {self._path} takes.")
        return converted

    def _predict(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Take the largest batches that the rows fill. Only a model with a fixed batch size needs padding."""
        if len(counts := sorted({len(x) for x in arrays})) > 1:
            raise ValueError(f"The inputs must have the same number of rows; got {counts}.")
        pieces: list[list[np.ndarray]] = []
        first, total = 0, counts[0]
        while first < total or not pieces:
            fitting = [variant for variant in self._variants if (variant.rows or 0) <= total - first]
            variant = fitting[-1] if fitting else self._variants[0]
            rows, batch = variant.rows or 0, [x[first : first + (variant.rows or 0)] for x in arrays]
            if fitting:
                pieces.append(self._run(variant, batch))
            else:
                padded = [np.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in batch]
                results = self._run(variant, padded)
                pieces.append(
                    [y[: len(y) // rows * (total - first)] if _has_rows(y, rows) else y for y in results]
                )
            first += rows
        if len(pieces) == 1:
            return pieces[0]
        return [np.concatenate(list(map(np.atleast_1d, ys))) for ys in zip(*pieces)]

    def _run(self, variant: Variant, arrays: list[np.ndarray]) -> list[np.ndarray]:
        device, buffers, count = self._device, self._buffers, len(variant.results)
        with device.running():
            try:
                loaded = self._loaded.get(variant.executable) or self._prepare(variant)
                batch = [device.upload(x, is_batch=True) for x in arrays]
                outputs = loaded.run([*batch, *[buffers[blob] for blob in variant.inputs]])
            except ProfileChanged as error:
                raise DeviceError(
                    f"{device} cannot run {self._path}. {error} Export it on this device."
                ) from None
            buffers.update(zip(variant.writes, outputs[count:]))
            return device.fetch(outputs[:count], variant.results)

    def _prepare(self, variant: Variant) -> LoadedExecutable:
        with container.checking(self._path):
            executable = Executable.from_json(files.expanded(self._packed[variant.executable]))
        if not self._loaded:
            self._self_test(executable)
        for number in set(variant.inputs) - set(self._buffers):
            blob = np.empty(0, np.uint8) if number is None else self._blobs[number]
            self._buffers[number] = self._device.upload(blob if blob.size % 4 else blob.view(np.uint32))
        self._loaded[variant.executable] = loaded = LoadedExecutable(executable, self._device)
        return loaded

    def _self_test(self, upcoming: Executable) -> None:
        """Run the tests that the file carries, unless they have passed on this device before."""
        device = self._device
        blobs = [self._packed[n] for n in dict.fromkeys(self._header.get("self_test", ()))]
        if not (blobs and known_answers.is_tested(device)):
            return
        cache, key = device.library.cache, known_answers.pass_key(device, digest(b"".join(blobs)))
        if cache.find(key):
            return
        with container.checking(self._path):
            tests = [known_answers.KnownAnswers.from_bytes(files.expanded(blob)) for blob in blobs]
        for outcome in known_answers.Outcomes(device).of(tests, upcoming.kernels()):
            if outcome != known_answers.PASSED:
                raise DeviceError(
                    f"{device} cannot run {self._path} correctly: the file's self-test {outcome}. Update the "
                    "driver, or export the file on this device, which then chooses kernels that are right."
                )
        cache.store([key], b"")


def _has_rows(y: np.ndarray, rows: int) -> bool:
    return y.ndim > 0 and len(y) % rows == 0


def _device_for(path: Path, api: str, made_for: str) -> Device:
    """Return the device in use or, if none was chosen, the best one with the file's API."""
    device = selection.current_device()
    if device and device.profile.api != api and not settings.device() and selection.discover(api)[0]:
        device = selection.open_device(api)
    if device is None or device.profile.api != api:
        raise DeviceError(
            f"{path} holds {api} kernels, for {made_for}, which {device or 'the reference'} "
            f"cannot run. Export it again for this device, or set GPUBACKEND_DEVICE={api}."
        )
    return device


def _unmet_needs(variant: Variant, device: Device) -> Iterator[str]:
    for name, least in variant.needs.items():
        has = getattr(device.profile, name)
        if has != least if isinstance(least, str) else np.ravel(has).tolist() < np.ravel(least).tolist():
            yield f"{name} of {least}, which is {has}"
