import contextlib

import pytest

from tests.support.running import left_to_inductor


@pytest.fixture
def left(device):
    """On a CPU, runs what is left to Inductor eagerly, which saves compiling it to C++."""
    with left_to_inductor(run_eagerly=True) if device == "cpu" else contextlib.nullcontext():
        yield
