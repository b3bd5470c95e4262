import collections
import contextlib
import gc
import os
import sys

# Inductor's vectorised C++ takes twice as long to compile, and the tests' tensors are tiny.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"

import pytest
import torch

from fusion_backend._torch import inductor
from tests.support.running import left_to_inductor
from tests.support.sampling import sampled


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=0, help="the seed that picks the cases of `quick` tests")


def pytest_sessionstart():
    """Tests compare with the models' own code. `transformers` would call an installed flash-linear-attention."""
    sys.modules["fla"] = None


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(config, items):
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("quick") and not item.get_closest_marker("slow"):
            cases[item.function].append(item)
    for own in cases.values():
        [count] = own[0].get_closest_marker("quick").args
        kept = sampled([item.nodeid for item in own], count, config.getoption("sample"))
        for item in own:
            if item.nodeid not in kept:
                item.add_marker(pytest.mark.slow)
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and there is none"))


def pytest_collection_finish():
    """Compiling makes many small objects, and each full collection would walk all that the imports made."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    torch.set_num_threads(1)  # The workers already fill the cores.


def pytest_configure():
    """Python maps and unmaps memory whenever its stack crosses the end of a 16 KB chunk, as compilers do all the time.

    A huge frame under each test gets a chunk with room for all the calls above it.
    """
    run = pytest.Function.runtest
    run.__code__ = run.__code__.replace(co_stacksize=2**18)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def device():
    """The GPU if there is one, else the CPU, where the interpreter runs the kernels."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def calls():
    """The calls that remain after fusion. Tests that take this skip Inductor's slow C++ compile."""
    with left_to_inductor(run_eagerly=True) as names:
        yield names


@pytest.fixture
def left(device):
    """On a CPU, runs what is left to Inductor eagerly, which saves compiling it to C++."""
    with left_to_inductor(run_eagerly=True) if device == "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Two processes on gloo, started when a test first needs them."""
    from tests.support.ranks import Ranks

    pool = Ranks(tmp_path_factory)
    yield pool
    pool.close()


@pytest.fixture
def without_inductor(monkeypatch):
    """Runs the fused graph eagerly. Our kernels still run, and no C++ is compiled around them."""
    monkeypatch.setattr(inductor, "compile_graph", lambda module, *_, **__: module.forward)
