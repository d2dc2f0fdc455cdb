import inspect
import operator
import re

import keras
import pytest
from keras.src import backend

from .table import all_cases, covered_function

# These return no floats that depend on their input, so there is no gradient to compare.
NOT_DIFFERENTIABLE = {"convert_to_numpy", "dtype", "is_tensor", "shape"}
# These take or give complex tensors, which this backend does not have.
COMPLEX = {"eig", "polar", "view_as_complex", "view_as_real"}


def public_functions(namespace):
    """Return the functions in a Keras namespace and in those below it."""
    found = set()
    for name, member in vars(namespace).items():
        if inspect.isfunction(member):
            found.add(member)
        elif inspect.ismodule(member) and member.__name__ == f"{namespace.__name__}.{name}":
            found |= public_functions(member)
    return found


def is_supplied(path):
    try:
        return callable(operator.attrgetter(path)(backend))
    except AttributeError:
        return False


@pytest.mark.parametrize("namespace", [keras.ops, keras.random], ids=["ops", "random"])
def test_the_backend_supplies_every_function_that_keras_calls(namespace):
    modules = {inspect.getmodule(function) for function in public_functions(namespace)}
    source = "\n".join(map(inspect.getsource, modules))
    called = set(re.findall(r"\bbackend\.((?:ops|random)(?:\.\w+)+)\(", source))
    fall_backs = {".".join(pair) for pair in re.findall(r'hasattr\(\s*backend\.([\w.]+),\s*"(\w+)"', source)}

    assert len(called) >= len(public_functions(namespace)) * 0.8, "the pattern misses Keras's calls"
    assert sorted(path for path in called - fall_backs if not is_supplied(path)) == []


def test_every_differentiable_op_has_a_parity_case():
    covered = {covered_function(case.name) for case in all_cases().values()}
    missing = {function.__name__ for function in public_functions(keras.ops) - covered}

    assert sorted(missing - NOT_DIFFERENTIABLE - COMPLEX) == []
