"""Compiles `layer(x)` once the same kind of call has been repeated, if nobody could tell the difference.

Besides its results, a call changes variables, the layers' losses, the masks of its arguments and the context
that it shares with its caller, and it may warn. The trace records each of these, and a replay does the same.
`supervision.py` stops a trace that would do anything else. The call then stays eager, as after any error.
"""

import functools
import itertools
import operator
import os
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree
from keras.src.backend.common import global_state
from keras.src.utils.traceback_utils import filter_traceback

from keras_gpubackend import ir
from keras_gpubackend.compiler.templates import Templates
from keras_gpubackend.core import Tape, Tensor
from keras_gpubackend.core.trace import listeners, outside_traces
from keras_gpubackend.process import deferring_handlers
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.src.convert import convert_to_tensor, to_device
from keras_gpubackend.src.guards import key_of
from keras_gpubackend.src.jit import _flatten, _Slot, _unflatten, open_axes, settings_key
from keras_gpubackend.src.programs import Entry, Programs
from keras_gpubackend.src.recording import Recordings
from keras_gpubackend.src.supervision import Noticeable, Supervisor, is_library_code
from keras_gpubackend.transforms.compiled import DynamicAxes
from keras_gpubackend.transforms.taped import Taped

EAGER_CALLS = 3  # Of one kind, before the first trace. Each further trace for that kind waits twice as long.
AFTER_REFUSAL = 2**10  # The calls to wait after a failed trace, because the obstacle may be removed.
MAX_KINDS = 256  # The kinds of call that are counted for one layer.
FEW_OPS = 6  # Eager mode defers this many elementwise ops in less time than a pass over their result takes.

_STATIC = (_Slot, bool, int, float, str)
# Under any of these, Keras does more than compute.
_SCOPES = ("stateless_scope", "symbolic_scope", "distribution", "in_tf_graph_scope", "remat_scope_stack")
_CONTEXT = "current_call_ctx"

Call = Callable[..., Any]


class _Thread(threading.local):
    stays_eager = False


_thread = _Thread()


@contextmanager
def eagerly() -> Iterator[None]:
    """Within the block, no call in this thread is counted or compiled."""
    outer, _thread.stays_eager = _thread.stays_eager, True
    try:
        yield
    finally:
        _thread.stays_eager = outer


def compiling(layer_call: Any) -> Call:
    """Wrap `Layer.__call__`, inside its traceback filter."""
    eager = layer_call.__wrapped__

    @functools.wraps(eager)
    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if listeners.trace or _thread.stays_eager:
            return eager(layer, *args, **kwargs)
        attributes: Any = vars(layer)
        if attributes.get("_run_eagerly"):
            with eagerly():
                return eager(layer, *args, **kwargs)
        if not hasattr(attributes, "calls") or (request := _Request.of(layer, args, kwargs)) is None:
            return eager(layer, *args, **kwargs)
        if not attributes.calls or attributes.calls.process != os.getpid():  # A fork may copy a held lock.
            attributes.calls = _Calls()
        return attributes.calls.run(functools.partial(eager, layer), request)

    return filter_traceback(call)


def _same(x: Any) -> Any:
    return x


def _first_places(tensors: list[Any]) -> list[int]:
    """Return where each tensor first occurs. Each occurrence of a NumPy array becomes a tensor of its own."""
    places: dict[int, int] = {}
    return [places.setdefault(id(x), i) if type(x) is Tensor else i for i, x in enumerate(tensors)]


def _outline(structure: Any) -> Any:
    """Return all that there is to know about `structure`, except for the values of its arrays."""
    tensors, leaves, tree = _flatten(structure, _same)
    return [(x.shape, x.dtype) if type(x) is Tensor else object() for x in tensors], key_of(leaves), tree


@dataclass
class _Request:
    """One call of a layer. Calls with equal keys are of the same kind."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arrays: list[Any]
    leaves: list[Any]
    tree: Any
    context: Any
    key: Hashable

    @staticmethod
    def of(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Request | None":
        """Return None for a call that is never compiled."""
        state, body = vars(global_state.GLOBAL_STATE_TRACKER), type(layer).call
        if type(body) is not types.FunctionType or not is_library_code(body.__code__, body.__globals__):
            return None
        if any(map(state.get, _SCOPES)) or settings.check() or settings.sync():
            return None
        try:
            arrays, leaves, tree = _flatten((args, kwargs), _same)
        except Exception:  # Such as a list that contains itself. Keras has its own error for that.
            return None
        if not arrays or not all(type(x) in _STATIC for x in leaves):
            return None
        if not all(type(x) is np.ndarray or (type(x) is Tensor and x.trace is None) for x in arrays):
            return None
        shared = dict(vars(context)) if (context := state.get(_CONTEXT)) else {}
        if shared.pop("entry_layer", None) is layer:
            return None
        key = (
            *[(type(x), x.shape, x.dtype) for x in arrays],
            *_first_places(arrays),
            *[x if type(x) is _Slot else key_of(x) for x in leaves],
            tree,
            key_of(shared),
            settings_key(),
        )
        return _Request(layer, args, kwargs, arrays, leaves, tree, context, key)


class _Replay(Entry):
    """The trace of one kind of call."""

    compiled: Taped

    def __init__(self, call: Call, request: _Request, calls: "_Calls", expected: Any) -> None:
        self._supervisor = Supervisor()
        # This holds the tensors of the results, the losses and the arguments, as positions in the arguments
        # followed by the program's outputs.
        self._sources: list[int] = []
        tensors = list(map(convert_to_tensor, request.arrays))
        with outside_traces(), calls.recordings.recording(request.layer, ()) as recorder:
            function = functools.partial(self._traced, call, request, expected)
            tagged = calls.tagger.tag(tensors, open_axes(request.layer))
            compiled = Taped(function, tagged, current_device(), calls.templates)
        _check_graph(compiled)
        super().__init__(compiled, self.results, recorder.guards, [])
        bases = {base for kind in self._supervisor.classes for base in kind.__mro__[:-2]}
        self._namespaces = [vars(base).values() for base in bases]
        self._members = list(itertools.chain(*self._namespaces))

    def _traced(self, call: Call, request: _Request, expected: Any, arguments: list[Tensor]) -> list[Tensor]:
        from keras.src.layers.layer import CallContext  # Keras imports its backend before its layers.

        tensors = [arguments[place] for place in _first_places(request.arrays)]
        given = args, kwargs = _unflatten(tensors, request.leaves, request.tree)
        before = _identities(given)
        context = CallContext(None)
        vars(context).update(vars(request.context or context), entry_layer=None)
        try:
            global_state.set_global_attribute(_CONTEXT, context)
            with self._supervisor.watching():
                returned = call(*args, **kwargs)
        finally:
            global_state.set_global_attribute(_CONTEXT, request.context)
        if _identities(given) != before or _outline(returned) != expected:
            raise Noticeable
        self._context = {name: x for name, x in vars(context).items() if name != "entry_layer"}
        self._loss_owners = [layer for layer, _ in self._supervisor.losses]
        losses = [added for _, added in self._supervisor.losses]
        self._supervisor.losses.clear()
        found, *self.results = _flatten((returned, losses, tensors), _same)
        table = {id(x): place for place, x in enumerate(arguments)}
        outputs = list({id(x): x for x in found if id(x) not in table}.values())
        table |= {id(x): place for place, x in enumerate(outputs, len(arguments))}
        self._sources = [table[id(x)] for x in found]
        self._unmasked = [i for i, x in enumerate(tensors) if getattr(x, "_keras_mask", False) is None]
        return outputs

    def is_current(self) -> bool:
        """Guards miss the special and private methods of Keras's classes, which a user may replace."""
        members = list(itertools.chain(*self._namespaces))
        is_unpatched = len(members) == len(self._members) and all(map(operator.is_, members, self._members))
        return is_unpatched and super().is_current()

    def suits_tapes(self) -> bool:
        """A subclass of `Tape` needs each op. So does a tape that follows one of the trace's constants."""
        return all(
            type(tape) is Tape
            and self.compiled.is_differentiable
            and not any(map(tape.follows, list(self._supervisor.constants.values())))
            for tape in listeners.tapes
        )

    def compute(self, request: _Request) -> list[Tensor]:
        """Run the program, and return the arguments followed by its outputs. A failure changes nothing."""
        for warning in self._supervisor.warnings:
            warnings.warn_explicit(*warning)
        program = self.compiled.program
        convert = to_device if program and program.device else convert_to_tensor
        arguments = list(map(convert, request.arrays))
        return arguments + self.compiled.apply(arguments)

    def finish(self, request: _Request, tensors: list[Tensor]) -> Any:
        """Repeat the call's effects on Python's objects, and return its results."""
        for place in self._unmasked:
            tensors[place]._keras_mask = None  # type: ignore[attr-defined]
        returned, losses, _ = _unflatten([tensors[place] for place in self._sources], *self.results)
        if request.context is None:
            request.layer._clear_losses()
        else:
            vars(request.context).update(self._context)
        for layer, added in zip(self._loss_owners, losses):
            layer._losses.extend(added)
        return returned


def _identities(structure: Any) -> Any:
    """Some preprocessing layers write their results into the dict that they were given."""
    leaves, spec = optree.tree_flatten(structure, namespace="keras")
    return key_of(leaves), spec


def _check_graph(compiled: Taped) -> None:
    """Refuse a graph whose errors eager mode would raise, or that eager mode fuses into its consumer."""
    nodes = list(compiled.program.graph.walk()) if compiled.program else []
    if any(x.primitive.calls_host or x.params.get("checked") for x in nodes):
        raise Noticeable
    is_deferred = all(x.kind not in (ir.Kind.HEAVY, ir.Kind.CONTROL) for x in nodes)
    if is_deferred and compiled.ops <= FEW_OPS and not compiled.is_small:
        raise Noticeable


@dataclass
class _Kind:
    """The history of one kind of call."""

    calls: int = 0
    wait: int = EAGER_CALLS
    is_refused: bool = False
    outline: Any = None  # Of the last eager results. The trace must give the same.


class _Calls:
    """The calls of one layer. A copy of the layer starts afresh."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self._kinds: dict[Hashable, _Kind] = {}
        self._replays, self._lock = Programs(), threading.RLock()
        self.tagger, self.templates, self.recordings = DynamicAxes(), Templates(), Recordings()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Calls, ()

    def run(self, call: Call, request: _Request) -> Any:
        if (kind := self._kinds.get(request.key)) is None:
            if len(self._kinds) >= MAX_KINDS:
                self._kinds.clear()
            kind = self._kinds[request.key] = _Kind()
        if kind.calls >= kind.wait or self._replays.under(request.key):
            with deferring_handlers(Supervisor.suspended), self._lock:
                replay: Any = self._replays.find(request.key) or self._traced(call, request, kind)
                if replay and replay.suits_tapes() and (tensors := self._computed(replay, request, kind)):
                    return replay.finish(request, tensors)
            if replay:
                return call(*request.args, **request.kwargs)
        # While this call may yet be compiled as a whole, the layers inside it are not compiled one by one.
        with nullcontext() if kind.is_refused else eagerly():
            returned = call(*request.args, **request.kwargs)
        kind.calls += 1
        if kind.calls >= kind.wait:
            kind.outline = _outline(returned)
        return returned

    def _traced(self, call: Call, request: _Request, kind: _Kind) -> _Replay | None:
        if kind.calls < kind.wait:
            return None
        kind.calls, kind.wait = 0, 2 * kind.wait
        try:
            replay = _Replay(call, request, self, kind.outline)
        except (Noticeable, Exception):  # If it is a real error, the eager call raises it.
            kind.is_refused, kind.wait = True, kind.wait + AFTER_REFUSAL
            return None
        kind.is_refused = False
        self._replays.add(request.key, replay)
        return replay

    def _computed(self, replay: _Replay, request: _Request, kind: _Kind) -> list[Tensor] | None:
        try:
            return replay.compute(request)
        except Exception:  # Eager mode has other limits on memory and types, and errors that name the layer.
            if (device := current_device()) and device.queue.unfinished:
                raise
            self._replays.drop(lambda entry: entry is replay)
            kind.is_refused, kind.wait = True, kind.wait + AFTER_REFUSAL
            return None
