import pytest

from fusion_backend._torch import inductor


@pytest.fixture
def runs(monkeypatch):
    """Inductor's settings for each graph that runs, in order. The graphs run eagerly."""
    found = []

    def compile_graph(module, inputs, patches):
        return lambda *args: (found.append(patches), module(*args))[1]

    monkeypatch.setattr(inductor, "compile_graph", compile_graph)
    return found
