import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and there is none"))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where a test that runs anywhere puts its tensors: the GPU if there is one, else the interpreter's CPU."""
    return "cuda" if torch.cuda.is_available() else "cpu"
