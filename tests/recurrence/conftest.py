import pytest

from fusion_backend.patterns.recurrence import operands


@pytest.fixture
def layers(monkeypatch):
    """The `Layer` of each op that a match has put in a graph."""
    found, op = [], operands.Recurrence
    monkeypatch.setattr(operands, "Recurrence", lambda layer: found.append(layer) or op(layer))
    return found
