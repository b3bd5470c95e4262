import pytest

from fusion_backend.lowerings.recurrence import tiles
from fusion_backend.patterns.recurrence import operands


@pytest.fixture
def layers(monkeypatch):
    """The `Layer` of each op that a match has put in a graph."""
    found, op = [], operands.Recurrence
    monkeypatch.setattr(operands, "Recurrence", lambda layer: found.append(layer) or op(layer))
    return found


@pytest.fixture
def as_if_large(monkeypatch):
    """A small test gets the gradients' kernels of a large one, whose products take bfloat16."""
    monkeypatch.setattr(tiles, "ENOUGH_CHUNKS", 0)
