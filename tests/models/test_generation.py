"""`generate()` in stages gives what KerasHub's one program gives, and pays only for the tokens that exist."""

import gc
import itertools

import keras
import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.lowering.lower import MAX_PARTS
from keras_gpubackend.generation import loop
from keras_gpubackend.runtime import limits
from keras_gpubackend.runtime.selection import use_device
from keras_gpubackend.target import Options
from tests.support.jax_process import on_jax
from tests.support.language_models import VOCABULARY, hub, prompts, tiny

pytestmark = pytest.mark.usefixtures("with_hub")

WINDOW = {"use_sliding_window_attention": True, "sliding_window_size": 16}
FAMILIES = {
    "Bloom": {},
    "Falcon": {},
    "Gemma": WINDOW,
    "Gemma3": WINDOW,
    "Gemma4": {"sliding_window_size": 16},
    "GPT2": {"max_sequence_length": 90},
    "GPTNeoX": {},
    "GptOss": {"sliding_window": 16, "top_k": 2},
    "Llama": {},
    "Mistral": {"sliding_window": 16},
    "Mixtral": {"sliding_window": 16},
    "OPT": {},
    "Phi3": {},
    "Qwen": {},
    "Qwen3": {},
    "Qwen3_5": {"layer_types": ["linear_attention", "full_attention"]}
    | {
        f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    },
    "Qwen3Moe": {},
    "QwenMoe": {},
}


@pytest.fixture
def cpu(monkeypatch):
    """A cache starts with 32 positions, so that short replies make it grow."""
    monkeypatch.setenv("GPUBACKEND_DEVICE", "cpu")
    monkeypatch.setattr(loop, "FIRST_CAPACITY", 32)
    monkeypatch.setattr(loop, "LEAST_ROOM", 1)


def generated(model, inputs, stop_ids=(2,)):
    outputs = model.make_generate_function()(inputs, stop_token_ids=stop_ids)
    return [ops.convert_to_numpy(outputs[name]).tolist() for name in inputs]


def in_one_program(model, *arguments):
    with use_device(None):
        return generated(model, *arguments)


def watching():
    class Watching(hub().samplers.GreedySampler):
        """Adds up the logits, which show an error that would not change a token."""

        def __init__(self):
            super().__init__()
            self.total = keras.Variable(np.zeros(VOCABULARY, "float32"))

        def compute_probabilities(self, logits):
            self.total.assign_add(ops.sum(logits, 0))
            return super().compute_probabilities(logits)

    return Watching()


@pytest.mark.parametrize(
    "family",
    [x if x in ("GPT2", "Gemma3") else pytest.param(x, marks=pytest.mark.exhaustive) for x in FAMILIES],
)
def test_a_padded_batch_that_is_read_in_chunks_has_the_logits_of_one_program(cpu, family):
    model, inputs = tiny(family, watching(), **FAMILIES[family]), prompts([41, 70], 80)
    assert model.make_generate_function().staged(inputs, None)
    results, total = generated(model, inputs, None), model.sampler.total.numpy()
    model.sampler.total.assign(0 * total)
    assert results == in_one_program(model, inputs, None)
    assert np.linalg.norm(total - model.sampler.total.numpy()) < 1e-4 * np.linalg.norm(total)


def sampled(names):
    options = {
        "TopP": {"p": 0.8, "seed": 1},
        "TopK": {"seed": 1},
        "Beam": {"num_beams": 2},
        "Contrastive": {"k": 2},
    }
    results = []
    for name in names:
        model = tiny(sampler=getattr(hub().samplers, f"{name}Sampler")(**options[name]), num_layers=1)
        results += [generated(model, prompts([20, 25], 45)) for _ in range(2)]
    return results


@pytest.mark.parametrize(
    "names", [["TopK", "Beam"], pytest.param(["TopP", "Contrastive"], marks=pytest.mark.exhaustive)]
)
def test_samplers_give_the_tokens_of_jax_while_the_cache_grows(cpu, names):
    assert sampled(names) == on_jax(sampled, names)


def test_a_sampler_that_needs_more_than_the_loop_s_state_runs_whole_after_the_prompt(cpu):
    class Biased(hub().samplers.GreedySampler):
        def __call__(self, next, prompt, cache, index, hidden_states, **options):
            bias = next(prompt, cache, index)[0] * ops.mean(hidden_states[:, :5])

            def biased(*arguments):
                logits, *rest = next(*arguments)
                return logits - 20 * bias, *rest

            return super().__call__(biased, prompt, cache, index, **options)

    model, inputs = tiny(sampler=Biased(), num_layers=1), prompts([20, 25], 45)
    assert not model.make_generate_function().staged(inputs, None)[0].has_loop
    assert generated(model, inputs) == in_one_program(model, inputs)


def test_a_reply_costs_the_same_whatever_max_length_is(monkeypatch):
    monkeypatch.setenv("GPUBACKEND_DEVICE", "cpu")
    model, costs = tiny(num_layers=1), []
    stop = in_one_program(model, prompts([20], 30), None)[0][0][25]
    for max_length in (600, 600, 2048):
        inputs, before = prompts([20], max_length), keras_gpubackend.stats()
        assert generated(model, inputs, [stop]) == in_one_program(model, inputs, [stop])
        costs.append(
            {name: keras_gpubackend.stats()[name] - before[name] for name in ("launches", "kernels_compiled")}
        )
    assert costs[1] == costs[2]


@pytest.mark.usefixtures("cpu")
def test_a_deep_model_updates_its_cache_in_place():
    model = tiny(num_layers=MAX_PARTS + 1, hidden_dim=64)
    stages, *_ = model.make_generate_function().staged(prompts([600], 700), None)
    traced = stages.traced(loop.Stage("decode", 2048))
    plan = compile(traced.graph, limits.published("rtx-4060"), (), Options(donations=traced.donations)).main
    weights, cache = sum(x.numpy().nbytes for x in model.weights), sum(stages.cache_bytes(2048))
    assert sum(x.bytes_moved for x in plan.launches()) < weights + 1.2 * cache  # The cache is not copied.


def test_a_generate_step_of_one_s_own_is_one_program_for_any_length(cpu):
    traces = itertools.count()

    class Own(hub().models.LlamaCausalLM):
        def generate_step(self, x):
            next(traces)
            return ops.cumsum(x, axis=1) / self.sampler.temperature

    def last(length):
        return float(model.make_generate_function()(np.ones((1, length), "float32"))[0, -1])

    model = Own(tiny(num_layers=1).backbone)
    model.compile(sampler=hub().samplers.GreedySampler(temperature=2.0))
    assert [last(8), last(8)] == [4, 4] and next(traces) == 1
    before = keras_gpubackend.stats()["kernels_compiled"]
    assert last(10) == 5 and keras_gpubackend.stats()["kernels_compiled"] == before
    model.sampler.temperature = 4.0
    assert last(8) == 2


def test_more_positions_than_a_model_has_are_refused(cpu):
    with pytest.raises(ValueError, match="90"):
        generated(tiny("GPT2", **FAMILIES["GPT2"]), prompts([5], 91))


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("sharpness", [0.1, 8])
def test_top_p_draws_what_a_full_sort_does(sharpness):
    logits = sharpness * np.random.default_rng(0).standard_normal((40, 3000), "float32")
    probabilities, samplers = (
        ops.softmax(logits),
        [hub().samplers.TopPSampler(0.9, k, 5) for k in (None, 3000)],
    )
    ours, theirs = (np.asarray(x.get_next_token(probabilities)) for x in samplers)
    assert ours.tolist() == theirs.tolist() != logits.argmax(1).tolist()


@pytest.mark.usefixtures("on_reference")
def test_quantizing_collects_no_garbage_and_drops_the_old_weights(monkeypatch):
    model = tiny()
    monkeypatch.setattr(gc, "collect", None)
    with pytest.warns(UserWarning, match="skipped"):
        model.quantize("int8", verbose=False)
    assert {x.dtype for x in model.weights if np.prod(x.shape) > VOCABULARY} == {"int8"}
