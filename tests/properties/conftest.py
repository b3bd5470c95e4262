import pytest

from fusion_backend._torch import inductor


@pytest.fixture
def without_inductor(monkeypatch):
    """The matcher's graph runs as it stands."""
    monkeypatch.setattr(inductor, "compile_graph", lambda module, *_, **__: module.forward)
