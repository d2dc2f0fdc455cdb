"""The writer of C reuses common subexpressions, but never one that reads a mutable variable."""

import pytest

from keras_gpubackend.codegen.source import Source, literal
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.runtime import limits


@pytest.fixture
def source():
    return Source(target_for(limits.published("h100")))


def test_an_expression_of_snapshots_is_reused_within_its_scope(source):
    x = source.snapshot(literal(1, "int32"))
    outer = source.let(f"{x} + 1")
    with source.when(f"{x} > 0"):
        assert source.let(f"{x} + 1") == outer
        inner = source.let(f"{x} + 2")
    assert source.let(f"{x} + 2") != inner


def test_an_expression_that_reads_a_mutable_variable_is_never_reused(source):
    x = source.mutable(literal(1, "int32"))

    def reads():
        return {source.let(f"2*{x}"), source.minimum(x, 9), source.named(x, 9), source.clamp(x, 9)}

    before = reads()
    source.accumulate(x, 1)
    assert before.isdisjoint(reads())


def test_a_vector_keeps_the_value_that_a_mutable_variable_had_when_it_was_packed(source):
    x = source.mutable(literal(1, "float32"))
    vector = source.splat(x, 4)
    assert [lane.text for lane in source.lanes(vector, 4)] == [f"{vector}.{letter}" for letter in "xyzw"]


def test_a_frozen_variable_is_reused_unless_the_expression_also_reads_a_mutable_one(source):
    frozen, *others = (source.mutable(literal(0, "int32")) for _ in range(10))  # mut1 is a prefix of mut10.
    source.freeze(frozen)
    assert source.let(f"{frozen} + 1") == source.let(f"{frozen} + 1")
    assert source.let(f"{frozen} + {others[-1]}") != source.let(f"{frozen} + {others[-1]}")


@pytest.mark.parametrize("change", [Source.assign, Source.accumulate])
def test_a_snapshot_or_a_frozen_variable_cannot_be_changed(source, change):
    zero = literal(0, "int32")
    for x in (source.snapshot(zero), source.freeze(source.mutable(zero))):
        with pytest.raises(AssertionError, match="not a mutable variable"):
            change(source, x, 1)
