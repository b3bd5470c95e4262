import pytest

from tests.helpers import left_to_inductor


@pytest.fixture
def calls():
    """The calls that remain after fusion. Tests that take this skip Inductor's slow C++ compile."""
    with left_to_inductor(run_eagerly=True) as names:
        yield names
