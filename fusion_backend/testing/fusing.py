"""Asserts that a function fuses, that our kernels ran, and that the values are right."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion_backend._torch.pytree import tree_leaves, tree_map_only
from fusion_backend.compiler import configure, explain
from fusion_backend.oracle import Float64, widened
from fusion_backend.report import Report


def assert_fuses(
    function: Callable[..., Any],
    *args: Any,
    patterns: Sequence[str],
    rtol: float = 0.0,
    atol: float = 0.0,
    **compile_kwargs: Any,
) -> Report:
    """Compiles and runs `function`, and checks that exactly `patterns` matched, in any order.

    It sets `fusion.interpret`, so small blocks fuse too. The results and the arguments afterwards must
    be as accurate as eager's (see `assert_accurate`), and the results must have eager's strides.
    """
    _, of_mode = configure(
        compile_kwargs.pop("mode", None), None
    )  # PyTorch takes no `mode` beside `options`.
    compile_kwargs["options"] = {"fusion.interpret": True, **of_mode, **compile_kwargs.get("options", {})}
    eager_args = _copied(args, lambda t: t)
    expected, (oracle, oracle_args) = function(*eager_args), _run_in_float64(function, args)
    report = explain(function, **compile_kwargs)(*args)
    found = [match.pattern for match in report.matches]
    assert sorted(found) == sorted(patterns), (
        f"expected the matches {list(patterns)}, found {found}\n{report}"
    )
    assert_accurate(
        (report.output, args), (expected, eager_args), (oracle, oracle_args), rtol=rtol, atol=atol
    )
    for at, (ours, theirs) in enumerate(zip(_tensors(report.output), _tensors(expected), strict=True)):
        steps = [
            [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1 and t.numel()]
            for t in (ours, theirs)
        ]
        assert steps[0] == steps[1], (
            f"result {at} has the strides {ours.stride()}, eager's has {theirs.stride()}"
        )
        assert ours.requires_grad == theirs.requires_grad, (
            f"result {at} differs from eager's in requires_grad"
        )
    return report


def assert_accurate(actual: Any, eager: Any, oracle: Any, *, rtol: float = 0.0, atol: float = 0.0) -> None:
    """Each tensor has eager's dtype and shape, its NaNs and infinities, and about its accuracy.

    That is: an error against `oracle` of at most twice eager's largest, plus a rounding to the
    tensor's dtype; or else within `rtol` and `atol` of the oracle.
    """
    for at, (ours, theirs, exact) in enumerate(zip(*map(_tensors, (actual, eager, oracle)), strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (
            f"tensor {at} is {ours.dtype} {list(ours.shape)}, eager's is {theirs.dtype} {list(theirs.shape)}"
        )
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs), f"tensor {at} differs from eager's"
            continue
        rounding = torch.finfo(ours.dtype).eps
        ours, theirs, exact = (t.detach().double() for t in (ours, theirs, exact))
        finite = theirs.isfinite()
        torch.testing.assert_close(
            ours[~finite], theirs[~finite], equal_nan=True, msg=f"tensor {at} lacks eager's NaN or infinity"
        )
        if finite.any():
            ours, theirs, exact = ours[finite], theirs[finite], exact[finite]
            error, baseline = (ours - exact).abs(), (theirs - exact).abs().max()
            allowed = torch.maximum(2 * baseline + rounding * exact.abs(), atol + rtol * exact.abs())
            assert bool((error <= allowed).all()), (
                f"tensor {at} is off by up to {error.max():.3g}; eager by {baseline:.3g}"
            )


def in_float64(function: Callable[..., Any], *args: Any) -> Any:
    """The oracle: `function` with its arguments, parameters and casts to floats of 16 bits or more in float64."""
    return _run_in_float64(function, args)[0]


def _run_in_float64(function: Callable[..., Any], args: Any) -> tuple[Any, Any]:
    args = _copied(args, widened)
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).double()
    with Float64():
        return function(*args), args


def _copied(args: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Copies with the same strides, so that a function may modify them."""

    def copy_of(tensor: torch.Tensor) -> torch.Tensor:
        span = (
            sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)) + 1
            if tensor.numel()
            else 0
        )
        memory = convert(tensor.detach().as_strided((span,), (1,))).clone()
        return memory.as_strided(tensor.shape, tensor.stride()).detach().requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy_of, args)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
