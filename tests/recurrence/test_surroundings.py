"""A function that is taken whole still heeds all that it reads besides its arguments, and every cut of its gradient."""

import argparse
import collections
import os
import sys
import threading
import types

import numpy as np
import pytest
import torch

from fusion_backend import explain, listening, recurrence
from tests.support.recurrence.spellings import quadratic, stepping, tensors
from tests.support.running import INTERPRET, compiled

pytestmark = pytest.mark.usefixtures("left")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def arguments(device):
    return [x.detach() for x in tensors("Q K V G", device=device, length=5)]


def attribute(holder):
    holder.scale = 2.0
    return (lambda x: x * holder.scale), lambda: setattr(holder, "scale", 3.0)


def item(holder):
    return (lambda x: x * float(holder[0])), lambda: holder.__setitem__(0, 3.0)


def submodule():
    layers = torch.nn.Sequential(torch.nn.LeakyReLU(0.1))
    return layers, lambda: setattr(layers[0], "negative_slope", 0.9)


def imported_inside():
    module = sys.modules["layer_settings"] = types.ModuleType("layer_settings")
    module.SCALE = 2.0

    def scaled(x):
        import layer_settings

        return x * layer_settings.SCALE

    return scaled, lambda: setattr(module, "SCALE", 3.0)


SETTINGS = {
    "Namespace": lambda: attribute(argparse.Namespace()),
    "threading.local": lambda: attribute(threading.local()),
    "deque": lambda: item(collections.deque([2.0])),
    "UserDict": lambda: item(collections.UserDict({0: 2.0})),
    "ndarray": lambda: item(np.array([2.0])),
    "a module of PyTorch's": submodule,
    "an import inside": imported_inside,
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.quick(2)
def test_a_setting_does_not_go_stale(name, device):
    read, change = SETTINGS[name]()

    def layer(q, k, v, g):
        return quadratic(read(q), k, v, g)

    fast, args = compiled(recurrence(layer)), arguments(device)
    with listening.collecting() as report:
        before = fast(*args)
    assert [match.pattern for match in report.matches] == ["recurrence"]
    change()
    assert not torch.allclose(layer(*args), before, **CLOSE)
    torch.testing.assert_close(fast(*args), layer(*args), **CLOSE)


def test_the_environment_does_not_go_stale(device, monkeypatch):
    def layer(q, k, v, g):
        return quadratic(q * float(os.getenv("LAYER_SCALE", "2")), k, v, g)

    fast, args = compiled(recurrence(layer)), arguments(device)
    before = fast(*args)
    monkeypatch.setenv("LAYER_SCALE", "4")
    torch.testing.assert_close(fast(*args), 2 * before, **CLOSE)


def test_dropout_returns_in_training_mode(device):
    dropout, args = torch.nn.Dropout(1.0).eval(), arguments(device)
    fast = compiled(recurrence(lambda q, k, v, g: quadratic(q, k, dropout(v), g)))
    assert fast(*args).any()
    dropout.train()
    assert not fast(*args).any()


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("cut", [torch.tensor, torch.ops.aten.detach.default])
def test_a_state_that_is_detached_by_another_name_is_a_miss(cut, device):
    function = recurrence(stepping(lambda state, t: cut(state)))
    report = explain(function, options=INTERPRET)(*tensors("q k v g beta", length=2, device=device))
    assert "recurrence" not in [match.pattern for match in report.matches]
    [miss] = [miss for miss in report.misses if miss.pattern == "recurrence"]
    assert "gradients are not the recurrence's" in miss.reason
