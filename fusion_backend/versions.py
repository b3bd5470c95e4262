"""The versions of PyTorch and Triton that this package is tested with."""

from __future__ import annotations

import functools
import warnings

import torch

TESTED = {"PyTorch": ("2.11", "2.14"), "Triton": ("3.6", "3.8")}  # those that `.ci/run` tests


class UntestedVersionWarning(UserWarning):
    """This backend relies on private interfaces of PyTorch and Triton, and has not been tested with this version's."""


def check() -> None:
    import triton

    _check("PyTorch", str(torch.__version__))
    _check("Triton", triton.__version__)


@functools.cache
def _check(package: str, version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED[package]:
        warnings.warn(
            f"fusion-backend is tested with {package} {' and '.join(TESTED[package])}, and this is {version}. "
            'Pass options={"fusion.verify": True} to check its results on your model.',
            UntestedVersionWarning,
            stacklevel=3,
        )
