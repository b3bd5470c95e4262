import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton

import fusion_backend
from fusion_backend._torch import inductor
from fusion_backend.testing import assert_accurate, in_float64

INTERPRET = {"fusion.interpret": True}
IS_TUNED_TRITON = triton.__version__.startswith("3.6")  # The tiles are chosen for this version.
UNTUNED_SPILL = 0 if IS_TUNED_TRITON else 56  # bytes, for the few kernels that spill under a later one


def compiled(function, **kwargs):
    """`function` under this backend, with the kernels interpreted on CPU tensors."""
    return torch.compile(function, backend=fusion_backend.backend, options=INTERPRET, **kwargs)


@contextlib.contextmanager
def left_to_inductor(run_eagerly=False):
    """Yields a list of the names of the calls in each graph that Inductor is given.

    `run_eagerly` replaces Inductor by AOTAutograd alone. Our ops and their gradients are traced and
    run as ever, and the C++ compile of whatever surrounds them is saved.
    """
    names = []
    compile_graph = inductor.compile_graph

    def spy(gm, inputs, patches):
        for module in gm.modules():
            calls = [node.target for node in module.graph.nodes if node.op.startswith("call")]
            names.extend(getattr(target, "__name__", target).removesuffix(".default") for target in calls)
        return (
            torch._dynamo.lookup_backend("aot_eager")(gm, inputs)
            if run_eagerly
            else compile_graph(gm, inputs, patches)
        )

    with mock.patch.object(inductor, "compile_graph", spy):
        yield names


def in_new_process(function, *args, cache):
    """`function(*args)` in a fresh Python whose compiler caches are in the folder `cache`. Values travel as JSON."""
    script = f"import json, {function.__module__} as m; print(json.dumps(m.{function.__name__}(*{args!r})))"
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def gradients(function, *args):
    """The results, then the gradients of a fixed random weighting of them."""
    args = [a.detach().requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a for a in args]
    results = function(*args)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    generator = torch.Generator().manual_seed(1)
    weights = [
        torch.randint(-4, 5, r.shape, generator=generator, dtype=torch.int8).to(r) / 4 for r in results
    ]
    live = [(result, weight) for result, weight in zip(results, weights, strict=True) if result.requires_grad]
    leaves = [a for a in args if isinstance(a, torch.Tensor) and a.requires_grad]
    found = torch.autograd.grad([r for r, _ in live], leaves, [w for _, w in live], materialize_grads=True)
    return [*results, *found]


def assert_gradients(function, *args, patterns, plain=None, rtol=1e-4, atol=1e-5, **kwargs):
    """`function` fuses, and its results and gradients are as accurate as eager's.

    The oracle runs `plain`, if given: the float64 mode does not reach a checkpoint's second run.
    """
    reports, options = [], INTERPRET | kwargs.pop("options", {})

    def fused(*args):
        reports.append(fusion_backend.explain(function, options=options, **kwargs)(*args))
        return reports[0].output

    actual = gradients(fused, *args)
    assert sorted(match.pattern for match in reports[0].matches) == sorted(patterns), reports[0]
    oracle = in_float64(lambda *args: gradients(plain or function, *args), *args)
    assert_accurate(actual, gradients(function, *args), oracle, rtol=rtol, atol=atol)
    return reports[0]
