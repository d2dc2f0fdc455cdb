"""Connectionist temporal classification: its loss and its decoders. Both scan over time."""

import math
from collections.abc import Sequence
from typing import Any

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.src.convert import as_indices, convert_to_tensor
from keras_gpubackend.src.ops.nn.common import is_position
from keras_gpubackend.src.ops.nn.probabilities import log_softmax
from keras_gpubackend.transforms.control import scan

# The loss uses this for log(0), so that a target too long for its input gives a large loss and not NaN.
_IMPOSSIBLE = -1e5
_NO_LABEL = -1  # Fills a decoded path after its end.

Step = tuple[list[Tensor], list[Tensor]]


def _log_add(first: Tensor, *others: Tensor) -> Tensor:
    """Return the log of the sum of the terms' exponentials."""
    largest = first
    for term in others:
        largest = lax.maximum(largest, term)
    largest = lax.stop_gradient(lax.select(lax.eq(largest, -math.inf), 0, largest))
    return largest + lax.log(sum((lax.exp(term - largest) for term in others), lax.exp(first - largest)))


def _shifted(x: Tensor, steps: int, fill: float) -> Tensor:
    """Move the columns of a matrix `steps` to the right."""
    return lax.slice_axis(lax.pad(x, ((0, 0), (steps, 0)), fill), 1, 0, x.shape[1])


def _column(op: str, lengths: Any, batch: int) -> Tensor:
    lengths = as_indices(lengths)
    if lengths.size != batch:
        raise ValueError(f"[{op}] Needs one length for each of {batch} sequences, got shape {lengths.shape}.")
    return lax.reshape(lengths, (batch, 1))


def _rows(x: Tensor, indices: Tensor) -> Tensor:
    """out[b, i] = x[b, indices[b, i]]."""
    taken = bind("gather", lax.reshape(x, (*x.shape[:2], math.prod(x.shape[2:]))), indices)
    return lax.reshape(taken, (*indices.shape, *x.shape[2:]))


def ctc_loss(target: Any, output: Any, target_length: Any, output_length: Any, mask_index: int = 0) -> Tensor:
    """The forward algorithm, over the states blank, label 0, blank, label 1, ..., blank."""
    labels, logits = as_indices(target), lax.at_least_float32(convert_to_tensor(output))
    if labels.ndim != 2 or logits.ndim != 3 or labels.shape[0] != logits.shape[0]:
        raise ValueError(
            "[ctc_loss] Needs a target of shape (batch, labels) and an output of (batch, time, classes), "
            f"got {labels.shape} and {logits.shape}."
        )
    (batch, frames, classes), longest = logits.shape, labels.shape[1]
    blank = mask_index + classes if mask_index < 0 else mask_index
    label_count = lax.minimum(_column("ctc_loss", target_length, batch), longest)
    labels = lax.select(lax.lt(lax.iota(longest, 1, 2), label_count), labels, blank)
    shape = (batch, 2 * longest + 1)
    states = bind("pad", labels, Tensor.of(blank, "int32"), starts=(0, 1), steps=(1, 2), shape=shape)
    position = lax.iota(shape[1], 1, 2)
    # The blank between two labels may be skipped, unless they are equal.
    may_skip = lax.ne(states, _shifted(states, 2, blank))
    emissions = lax.moveaxis(_rows(lax.transpose(log_softmax(logits), (0, 2, 1)), states), 2, 0)
    running = lax.lt(lax.iota(frames, 0, 3), _column("ctc_loss", output_length, batch))

    def advance(carries: Sequence[Tensor], frame: Sequence[Tensor]) -> Step:
        [log_alpha], (emission, is_running) = carries, frame
        skipped = lax.select(may_skip, _shifted(log_alpha, 2, _IMPOSSIBLE), -math.inf)
        arrived = _log_add(log_alpha, _shifted(log_alpha, 1, -math.inf), skipped)
        return [lax.select(is_running, arrived + lax.maximum(emission, _IMPOSSIBLE), log_alpha)], []

    start = lax.select(lax.eq(position, 0), 0, lax.full(shape, _IMPOSSIBLE, logits.dtype))
    [log_alpha], _ = scan(advance, [start], [emissions, running], frames)
    on_blank = lax.sum(lax.select(lax.eq(position, 2 * label_count), log_alpha, 0), 1)
    on_label = lax.reduce("max", lax.select(lax.eq(position, 2 * label_count - 1), log_alpha, -math.inf), 1)
    return -_log_add(on_blank, on_label)


def ctc_decode(
    inputs: Any,
    sequence_lengths: Any,
    strategy: str = "greedy",
    beam_width: int = 100,
    top_paths: int = 1,
    merge_repeated: bool = True,
    mask_index: int | None = 0,
) -> tuple[Tensor, Tensor]:
    """Returns paths of shape (paths, batch, time), filled with -1, and scores of shape (batch, paths)."""
    if strategy not in ("greedy", "beam_search"):
        raise ValueError(f"Invalid strategy {strategy}. Use 'greedy' or 'beam_search'.")
    logits = lax.at_least_float32(convert_to_tensor(inputs))
    if logits.ndim != 3:
        raise ValueError(f"[ctc_decode] Needs inputs of shape (batch, time, classes), got {logits.shape}.")
    batch, frames, classes = logits.shape
    blank = classes - 1 if mask_index is None else mask_index
    running = lax.lt(lax.iota(frames, 1, 2), _column("ctc_decode", sequence_lengths, batch))
    if strategy == "greedy":
        return _greedy(logits, running, blank, merge_repeated)
    if not 0 < top_paths <= beam_width:
        raise ValueError(
            f"[ctc_decode] top_paths must be from 1 to beam_width={beam_width}, got {top_paths}."
        )
    return _beam_search(log_softmax(lax.stop_gradient(logits)), running, blank, beam_width, top_paths)


def _greedy(logits: Tensor, running: Tensor, blank: int, merge_repeated: bool) -> tuple[Tensor, Tensor]:
    best = lax.reduce("argmax", logits, 2)
    kept = lax.and_(running, lax.ne(best, blank))
    if merge_repeated:
        kept = lax.and_(kept, lax.ne(best, _shifted(best, 1, _NO_LABEL)))
    kept_first = lax.argsort(lax.cast(lax.not_(kept), "int32"))
    path = _rows(lax.select(kept, best, _NO_LABEL), kept_first)
    score = lax.sum(lax.select(running, lax.reduce("max", logits, 2), 0), 1, keepdims=True)
    return lax.expand_dims(path, 0), -score


def _beam_search(logs: Tensor, running: Tensor, blank: int, width: int, count: int) -> tuple[Tensor, Tensor]:
    """Prefix search. The beams are distinct paths, best first; an unused one has no probability.

    A beam has two log-probabilities: of its alignments that end in a blank, and of those that end in a label.
    """
    batch, frames, classes = logs.shape
    time, label = lax.iota(frames, 2, 3), lax.iota(classes, 2, 3)

    def advance(beams: Sequence[Tensor], frame: Sequence[Tensor]) -> Step:
        (paths, lengths, on_blank, on_label), (emission, is_running) = beams, frame
        total = _log_add(on_blank, on_label)
        at_end = is_position(lengths - 1, frames, 2)
        last = lax.reduce("max", lax.select(at_end, paths, _NO_LABEL), 2)
        is_last = is_position(last, classes, 2)
        emission = lax.expand_dims(emission, 1)

        def emitted(chosen: Tensor) -> Tensor:
            return lax.reduce("max", lax.select(chosen, emission, -math.inf), 2)

        # Each beam grows by each label; by its own last label only after a blank.
        grown = lax.select(is_last, lax.expand_dims(on_blank, 2), lax.expand_dims(total, 2)) + emission
        grown = lax.reshape(lax.select(lax.eq(label, blank), -math.inf, grown), (batch, width * classes))

        # A grown path that is a beam already adds to that beam, and is no candidate itself.
        parent, has_parent = _parents(paths, lax.select(at_end, _NO_LABEL, paths), total)
        duplicate = lax.select(lax.and_(has_parent, lax.gt(lengths, 0)), parent * classes + last, -1)
        inherited = lax.select(lax.ge(duplicate, 0), _rows(grown, duplicate), -math.inf)
        grown = lax.select(lax.reduce("max", is_position(duplicate, width * classes, 2), 1), -math.inf, grown)
        stay_on_blank = total + emitted(lax.eq(label, blank))
        stay_on_label = _log_add(on_label + emitted(is_last), inherited)

        # The candidates are the grown paths, then the beams as they are.
        on_blank = lax.pad(stay_on_blank, ((0, 0), (width * classes, 0)), -math.inf)
        on_label = lax.concatenate([grown, stay_on_label], 1)
        best = lax.slice_axis(lax.argsort(-_log_add(on_blank, on_label)), 1, 0, width)
        grows = lax.lt(best, width * classes)
        source = lax.select(grows, lax.div(best, classes), best - width * classes)
        lengths = _rows(lengths, source)
        new_label = lax.expand_dims(lax.select(grows, lax.rem(best, classes), _NO_LABEL), 2)
        paths = lax.select(lax.eq(time, lax.expand_dims(lengths, 2)), new_label, _rows(paths, source))
        after = [paths, lengths + lax.cast(grows, "int32"), _rows(on_blank, best), _rows(on_label, best)]
        return [
            lax.select(lax.reshape(is_running, (batch,) + (1,) * (new.ndim - 1)), new, old)
            for new, old in zip(after, beams)
        ], []

    nothing = lax.full((batch, width), -math.inf, logs.dtype)
    start = [
        lax.full((batch, width, frames), _NO_LABEL, "int32"),
        lax.full((batch, width), 0, "int32"),
        lax.select(lax.eq(lax.iota(width, 1, 2), 0), 0, nothing),
        nothing,
    ]
    beams, _ = scan(advance, start, [lax.moveaxis(logs, 1, 0), lax.moveaxis(running, 1, 0)], frames)
    paths, _, on_blank, on_label = (lax.slice_axis(x, 1, 0, count) for x in beams)
    scores = _log_add(on_blank, on_label)
    paths = lax.select(lax.expand_dims(lax.eq(scores, -math.inf), 2), _NO_LABEL, paths)
    return lax.moveaxis(paths, 1, 0), scores


def _parents(paths: Tensor, prefixes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """For each beam in use, return the beam in use whose path is its prefix, and whether there is one."""
    equal = lax.reduce("min", lax.eq(lax.expand_dims(prefixes, 2), lax.expand_dims(paths, 1)), 3)
    used = lax.gt(scores, -math.inf)
    equal = lax.and_(equal, lax.expand_dims(used, 1))
    return lax.reduce("argmax", lax.cast(equal, "int32"), 2), lax.and_(lax.reduce("max", equal, 2), used)
