"""A loaded file of a causal language model, for `stream`."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_gpubackend import files
from keras_gpubackend.errors import DeviceError, ProfileChanged
from keras_gpubackend.exported import container
from keras_gpubackend.exported.function import Function, Variant
from keras_gpubackend.exported.tokenizer import Tokenizer
from keras_gpubackend.generation import text
from keras_gpubackend.generation.loop import Prefix, Program, Stage, Stages, run_in_place
from keras_gpubackend.runtime.device import Buffer


class LanguageModel(Function, Stages):
    """Each variant of the file is one stage. `docs/export.rst` lists the keys of the header's generator."""

    def __init__(self, path: Path, header: dict[str, Any], blobs: container.Blobs) -> None:
        super().__init__(path, header, blobs)
        self.device = self._device
        self._prefixes: dict[str, Prefix] = {}
        with container.checking(path):
            about = header["generator"]
            self.stop_ids, self.parts, self.length = about["stop_ids"], about["parts"], about["length"]
            self.has_loop, self.is_incremental = about["has_loop"], about["is_incremental"]
            self.reads_in_chunks, self._max_length = about["reads_in_chunks"], about["max_length"]
            self._cache_bytes, self._mask_dtype = dict(about["cache_bytes"]), about["mask_dtype"]
            pairs = zip(about["stages"], header["variants"], strict=True)
            self._stages = {Stage(*stage): Variant(**fields) for stage, fields in pairs}
            # A board may have the memory for a short cache only.
            unmet = (stage.capacity for stage, x in self._stages.items() if x not in self._variants)
            too_large = min(unmet, default=float("inf"))
            self.capacities = [n for n in self._cache_bytes if n < too_large]
            fields = about["tokenizer"]
            self._tokenizer = Tokenizer(**fields | {"data": files.expanded(blobs[fields["data"]].tobytes())})

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"{self._path} holds a language model. Use keras_gpubackend.stream(model, prompt).")

    def stream(self, prompt: str, max_length: int | None) -> Iterator[str]:
        max_length, longest = max_length or self._max_length, max(self.capacities, default=0)
        if max_length > longest or self.length not in (None, max_length):
            allowed = f"up to {longest}" if max_length > longest else self.length
            raise ValueError(
                f"On {self.device}, {self._path} takes a max_length of {allowed}, not {max_length}. For "
                "another, set model.preprocessor.sequence_length and export the model again."
            )
        tokens = self._tokenizer.encode(prompt)[:max_length]
        if not tokens:
            raise ValueError("The prompt has no tokens, so there is nothing to continue.")
        token_ids, mask = np.zeros((1, max_length), np.int32), np.zeros((1, max_length), self._mask_dtype)
        token_ids[:] = self._header["generator"]["pad_id"]
        token_ids[0, : len(tokens)], mask[0, : len(tokens)] = tokens, True
        return text.stream(self, token_ids, mask, self._prefixes, self._tokenizer.decode)

    def cache_bytes(self, capacity: int) -> list[int]:
        return self._cache_bytes[capacity]

    def program(self, stage: Stage) -> Program:
        return Program(functools.partial(self._run_stage, self._stages[stage]), self._stages[stage].results)

    def _run_stage(self, variant: Variant, arguments: list[Buffer]) -> list[Buffer]:
        try:
            loaded = self._loaded.get(variant.executable) or self._prepare(variant)
            weights = list(map(self._buffers.__getitem__, variant.inputs))
            outputs = run_in_place(loaded.start, arguments, weights, self.device)
        except ProfileChanged as error:
            raise DeviceError(
                f"{self.device} cannot run {self._path}. {error} Export it on this device."
            ) from None
        self._buffers.update(zip(variant.writes, outputs[len(variant.results) :]))
        return outputs[: len(variant.results)]
