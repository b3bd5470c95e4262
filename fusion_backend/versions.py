"""The versions of PyTorch that this package is tested with."""

from __future__ import annotations

import functools
import warnings

import torch

TESTED = ("2.11", "2.14")  # those that `.ci/run` tests


class UntestedVersionWarning(UserWarning):
    """This backend relies on PyTorch's private interfaces, and has not been tested with this version's."""


def check() -> None:
    _check(str(torch.__version__))


@functools.cache
def _check(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED:
        warnings.warn(
            f"fusion-backend is tested with PyTorch {' and '.join(TESTED)}, and this is {version}. "
            'Pass options={"fusion.verify": True} to check its results on your model.',
            UntestedVersionWarning,
            stacklevel=3,
        )
