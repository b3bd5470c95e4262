import pytest

from fusion_backend._torch import inductor


@pytest.fixture
def without_inductor(monkeypatch):
    """Runs the fused graph eagerly. Our kernels still run, and no C++ is compiled around them."""
    monkeypatch.setattr(inductor, "compile_graph", lambda module, *_, **__: module.forward)
