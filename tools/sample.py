"""A pytest plugin for slow, emulated machines: `--sample=N` runs N of the tests, the same N every time."""

import random


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=0, help="run only this many tests; 0 runs them all")


def pytest_collection_finish(session):
    count = session.config.getoption("--sample")
    if 0 < count < len(session.items):
        chosen = set(random.Random(0).sample(session.items, count))
        session.config.hook.pytest_deselected(items=[item for item in session.items if item not in chosen])
        session.items[:] = [item for item in session.items if item in chosen]
