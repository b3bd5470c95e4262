"""Catches each warning and error by its name."""

import warnings

import pytest
import torch

import fusion_backend

INTERPRET = {"fusion.interpret": True}
x = torch.randn(4, 8)


@fusion_backend.register_pattern(
    name="wrong",
    example_inputs=lambda: (x,),
    replacement=torch.sin,
    when=lambda x: x.dim() == 2 or "not a matrix.",
)
def bent(x):
    return x.sin().tanh()


try:
    with pytest.raises(fusion_backend.VerificationError) as caught:
        torch.compile(bent, backend="fusion", options=INTERPRET | {"fusion.verify": True})(x)
    [miss] = fusion_backend.explain(bent, options=INTERPRET)(x[0]).misses
finally:
    fusion_backend.unregister_pattern("wrong")
assert miss.reason == "not a matrix."
assert caught.value.pattern == "wrong"
assert caught.value.source.startswith(f"{__file__}:")
assert caught.value.error > caught.value.allowed

with pytest.warns(UserWarning, match="not batch invariant: cumsum"):
    report = fusion_backend.explain(
        lambda x: x.cumsum(1), options=INTERPRET | {"fusion.batch_invariant": True}
    )(x)
assert [miss.pattern for miss in report.misses] == ["batch_invariant"]

with pytest.raises(ValueError, match=r"fusion\.verify"):
    fusion_backend.explain(bent, options={"fusion.verfy": True})

with warnings.catch_warnings():
    warnings.simplefilter("error", fusion_backend.RetreatWarning)
    warnings.simplefilter("error", fusion_backend.UntestedVersionWarning)
    torch.testing.assert_close(torch.compile(bent, backend="fusion")(x), bent(x))
