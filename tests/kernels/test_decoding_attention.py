"""Attention for a few queries, and attention on a cache that is only partly filled."""

import numpy as np
import pytest
from keras import ops

from tests.support import skeletons
from tests.support.attention import case, check, kinds, padding
from tests.support.graphs import random

PROFILES = ["cpu-8", "cpu-16", "intel-hd630"]


def forward(function, *arrays):
    return lambda *xs: function(*xs)[:1], *arrays


def filled(keys, *counts, queries=1):
    """Return the mask of caches that hold `counts` keys before the first query."""
    ends = np.array(counts)[:, None, None, None] + np.arange(queries)[:, None]
    return np.arange(keys) < ends


@pytest.mark.parametrize("profile", ["cpu-4", "cpu-16"])
@pytest.mark.parametrize(
    "options",
    [
        {"masks": padding(2, 3, 37), "soft_cap": 3.0, "bias": random(1, 6, 3, 37)},
        {"masks": padding(2, 3, 37), "window": 20, "zero_masked_rows": True, "keep": 0.7},
        {"is_causal": True, "dtype": "bfloat16"},
    ],
    ids=["bias", "dropout", "causal"],
)
def test_a_few_queries_take_one_kernel_on_a_cpu(profile, options):
    program = check(skeletons.imitating(profile), *forward(*case(3, 37, (16, 48), (6, 2), 2, **options)))
    assert kinds(program.executable) == ["attention_row"]


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("keys", [70, 2048])
def test_the_empty_part_of_a_cache_does_not_reach_the_result(profile, keys):
    """The rows have one key, several blocks of keys, and none, which gives the mean of the values."""
    mask = filled(keys, 1, 45, 0)
    function, *arrays = case(1, keys, (16, 16), (3, 1), 3, masks=[mask])
    arrays[1][:, 45:] = arrays[2][:2, 45:] = np.nan
    program = check(skeletons.imitating(profile), *forward(function, *arrays))
    assert kinds(program.executable) == ["attention_row"]


def test_a_chunk_of_a_prompt_skips_the_blocks_that_are_masked():
    mask = filled(300, 70, 1, queries=20)
    mask[1, 0, 3] = False
    function, *arrays = case(20, 300, (16, 16), (2, 1), 2, masks=[mask])
    arrays[1][:, 90:] = arrays[2][0, 80:] = np.nan
    assert kinds(check(skeletons.imitating("cpu-8"), *forward(function, *arrays)).executable) == ["attention"]


@pytest.mark.parametrize("profile", PROFILES[1:])
def test_repeated_keys_are_read_once_and_a_long_cache_is_split_without_a_copy(profile):
    def attend(query, key, value, mask):
        key, value = (ops.repeat(x, 3, axis=2) for x in (key, value))
        return [ops.dot_product_attention(query, key, value, mask=mask)]

    key, value = (random(1, 2048, 1, 32, seed=seed) for seed in (1, 2))
    program = check(skeletons.imitating(profile), attend, random(1, 1, 3, 32), key, value, filled(2048, 600))
    launches = list(program.executable.main.launches())
    [attention] = [x for x in launches if x.kernel.name.startswith("attention")]
    assert attention.items > (1 if "cpu" in profile else 3 * 256)
    assert sum(x.bytes_moved for x in launches) < 1.1 * 2 * key.nbytes
