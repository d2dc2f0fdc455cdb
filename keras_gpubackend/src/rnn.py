"""The loop behind every recurrent layer: one scan over the layer's own cell."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from keras.src import tree

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.control import Nest
from keras_gpubackend.transforms.control import scan
from keras_gpubackend.transforms.vectorize import leading_size


def rnn(
    step_function: Callable[[Any, Any], tuple[Any, Any]],
    inputs: Any,
    initial_states: Any,
    go_backwards: bool = False,
    mask: Any = None,
    constants: Any = None,
    unroll: bool = False,
    input_length: int | None = None,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    return_all_outputs: bool = True,
) -> tuple[Any, Any, Any]:
    """Return the last output, the outputs in the order of the steps, and the last states.

    Without `return_all_outputs` the outputs hold the last step only.
    """

    def time_first(x: Tensor) -> Tensor:
        return x if time_major else lax.moveaxis(x, 1, 0)

    input_nest, state_nest, output_nest = Nest(), Nest(), Nest()
    sequences, first = [time_first(x) for x in input_nest.flatten(inputs)], state_nest.flatten(initial_states)
    masks = [time_first(convert_to_tensor(x, "bool")) for x in Nest().flatten(mask)[:1]]
    masks = [lax.reduce("max", x, range(2, x.ndim)) if x.ndim > 2 else x for x in masks]
    length = leading_size("rnn", [*sequences, *masks])
    if not length:
        raise ValueError("[rnn] The sequences have no time steps, so there is no last output. Pad them.")
    from_state: dict[int, int] = {}  # For each output that is not stacked, the final state that equals it.
    needs_fill: set[int] = set()  # These outputs are forward-filled over masked steps after the scan.

    def body(states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nested = state_nest.pack(states)
        result, updated = step_function(
            input_nest.pack(rows[: len(sequences)]), (*nested, *constants) if constants else nested
        )
        outputs, new = output_nest.flatten(result), Nest().flatten(updated)
        if len(new) != len(states):
            raise ValueError(f"[rnn] The cell takes {len(states)} states but returns {len(new)}.")
        for position, y in enumerate(outputs):
            state_index = next((i for i, x in enumerate(new) if x is y), None)
            if state_index is not None and not return_all_outputs and not (masks and zero_output_for_mask):
                from_state[position] = state_index
            elif masks:
                previous = states[state_index] if state_index is not None else _output_state(nested)
                if not zero_output_for_mask and previous is not None and previous.shape == y.shape:
                    outputs[position] = _where(rows[-1], y, lax.cast(previous, y.dtype))
                else:
                    outputs[position] = _where(rows[-1], y, 0)
                    needs_fill.update([] if zero_output_for_mask else [position])
        new = [lax.cast(x, old.dtype) for x, old in zip(new, states)]
        if masks:
            new = [_where(rows[-1], x, old) for x, old in zip(new, states)]
        return new, [y for position, y in enumerate(outputs) if position not in from_state]

    unroll = unroll and not _is_built_in(step_function)
    finals, stacks = scan(body, first, [*sequences, *masks], length, go_backwards, unroll)
    lasts, sequence_outputs = [], []
    for position in range(len(from_state) + len(stacks)):
        if position in from_state:
            last = lax.identity(finals[from_state[position]])
        else:
            stack = lax.flip(stacks.pop(0), 0) if go_backwards else stacks.pop(0)
            if position in needs_fill:
                stack = _forward_filled(stack, lax.flip(masks[0], 0) if go_backwards else masks[0])
            last = lax.reshape(lax.slice_axis(stack, 0, length - 1, 1), stack.shape[1:])
        lasts.append(last)
        sequence_outputs.append(time_first(stack if return_all_outputs else lax.expand_dims(last, 0)))
    return output_nest.pack(lasts), output_nest.pack(sequence_outputs), state_nest.pack(finals)


def _is_built_in(step_function: Callable[..., Any]) -> bool:
    """Keras's own cells do the same at each step, so unrolling them would only take long to compile."""
    if getattr(step_function, "__qualname__", "") != "RNN.inner_loop.<locals>.step":
        return False
    cell = inspect.getclosurevars(step_function).nonlocals["self"].cell
    parts = cell._flatten_layers() if hasattr(cell, "_flatten_layers") else [cell]
    return all(type(part).__module__.startswith("keras.") for part in parts)


def _where(mask: Tensor, x: Tensor, otherwise: lax.Operand) -> Tensor:
    return lax.select(lax.expand_dims(mask, *range(mask.ndim, x.ndim)), x, otherwise)


def _output_state(states: Any) -> Tensor | None:
    """Return the state that JAX outputs at a masked step: the first state of the last stacked cell."""
    leaves = tree.flatten(states[-1] if states and tree.is_nested(states[0]) else states)
    return leaves[0] if leaves else None


def _forward_filled(stack: Tensor, mask: Tensor) -> Tensor:
    """Give each masked step the output of the latest step that was not masked."""
    latest = lax.cumulate("max", lax.select(mask, lax.iota(mask.shape[0], 0, 2), 0), 0)
    return lax.take_along_axis(stack, lax.expand_dims(latest, *range(2, stack.ndim)), 0)


def cudnn_ok(*args: Any, **kwargs: Any) -> bool:
    return False


def _no_special_kernel(*args: Any, **kwargs: Any) -> NoReturn:
    """Keras's layers try these first, and fall back to `rnn` on this error."""
    raise NotImplementedError


lstm = gru = bidirectional_lstm = bidirectional_gru = _no_special_kernel
