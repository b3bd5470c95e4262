"""A long compile says what it is doing."""

import logging
import threading

import pytest
import torch

from fusion_backend import progress
from fusion_backend._torch import inductor


@pytest.fixture
def told(monkeypatch):
    lines = []
    monkeypatch.setattr(progress.log, "handle", lines.append)
    progress.forget()
    return lines


def test_only_the_first_long_compile_is_announced(told, monkeypatch):
    def slow(module, *_):
        for timer in threading.enumerate():
            if isinstance(timer, threading.Timer):
                timer.join()
        return module

    monkeypatch.setattr(progress, "PATIENCE", 0.01)
    monkeypatch.setattr(inductor, "compile_graph", slow)
    for function in (lambda x: x.sin() + 1, lambda x: x.cos()):
        torch.compile(function, backend="fusion")(torch.ones(2))
    [record] = told
    assert record.levelno == logging.WARNING  # the level that Python prints by default
    assert "a graph of 2 operations" in record.getMessage()


def test_a_short_compile_is_silent_and_leaves_no_thread(told, without_inductor):
    torch.compile(torch.sin, backend="fusion")(torch.ones(2))
    assert not told
    assert not any(isinstance(thread, threading.Timer) for thread in threading.enumerate())
