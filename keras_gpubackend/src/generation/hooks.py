"""Two places at which a trace of KerasHub's `generate_step` can be diverted: its prompt pass and its loop."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# The loops of these samplers make one token in each iteration. Their variables start (prompt, cache, index).
SAMPLER, BEAM, CONTRASTIVE = (
    f"keras_hub.src.samplers.{name}" for name in ("sampler", "beam_sampler", "contrastive_sampler")
)
Hook = Callable[..., Any]
_hooks: ContextVar[dict[str, Hook]] = ContextVar("hooks")


class Done(BaseException):
    """Ends the trace early. It is no `Exception`, so that a sampler's own handlers let it pass."""


def diverted(model: Any, inputs: Any, stop_ids: Any, **hooks: Hook) -> Any:
    """Run `generate_step` with each hook in place of the first call of its kind.

    `prompt_pass(call, arguments)` gets `call_with_cache` and its arguments by name. `loop(cond, body,
    variables)` gets a loop of KerasHub's own. If a hook raises `Done(x)`, the result is `x`.
    """
    token = _hooks.set(hooks)
    try:
        return model.generate_step(inputs, stop_token_ids=stop_ids)
    except Done as done:
        return done.args[0]
    finally:
        _hooks.reset(token)


def wrap_call_with_cache(call: Hook) -> Hook:
    signature = inspect.signature(call)

    @functools.wraps(call)
    def call_with_cache(*args: Any, **kwargs: Any) -> Any:
        hook = _hooks.get({}).pop("prompt_pass", None)
        return hook(call, signature.bind(*args, **kwargs).arguments) if hook else call(*args, **kwargs)

    return call_with_cache


def wrap_run_loop(run: Hook) -> Hook:
    signature = inspect.signature(run)

    @functools.wraps(run)
    def run_loop(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        is_known = getattr(given["body"], "__module__", None) in (SAMPLER, BEAM, CONTRASTIVE)
        hook = _hooks.get({}).pop("loop", None) if is_known else None
        return hook(given["cond"], given["body"], given["loop_vars"]) if hook else run(*args, **kwargs)

    return run_loop
