"""Two real processes on gloo, which run the test functions that they are sent."""

import concurrent.futures
import datetime
import functools
import multiprocessing
import os
import traceback
import warnings

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from fusion_backend import RetreatWarning

WORLD = 2


class Ranks:
    def __init__(self, folders):
        self._folders, self._workers = folders, []

    def run(self, function, *args, **kwargs):
        """Calls `function` on both ranks, with the same seed, and returns their results."""
        if not self._workers:
            store, spawn = self._folders.mktemp("group") / "store", multiprocessing.get_context("spawn")
            self._workers = [
                concurrent.futures.ProcessPoolExecutor(1, spawn, _join, (rank, store))
                for rank in range(WORLD)
            ]
        futures = [worker.submit(_call, function, args, kwargs) for worker in self._workers]
        try:
            for future in concurrent.futures.as_completed(futures):
                future.result()
        except BaseException:
            self.close()  # The ranks may be out of step.
            raise
        return [future.result() for future in futures]

    def close(self):
        for worker in self._workers:
            worker.shutdown(wait=False)
        self._workers = []


def _join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", RetreatWarning)
    dist.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(minutes=5), world_size=WORLD, rank=rank
    )


def _call(function, args, kwargs):
    torch.compiler.reset()
    torch.manual_seed(0)
    try:
        return function(*args, **kwargs)
    except BaseException:  # Not every exception can be pickled.
        raise AssertionError(f"on rank {dist.get_rank()}:\n{traceback.format_exc()}") from None


@functools.cache
def mesh(*shape):
    return dist.init_device_mesh("cpu", shape or (WORLD,))


def spread(tensors, *placements):
    """DTensor leaves, with one placement each and replicas for the rest. A list is for a mesh of two dimensions."""
    on = mesh(WORLD, 1) if isinstance(placements[0], list) else mesh()
    given = [p if isinstance(p, list) else [p] for p in placements]
    given += [[Replicate()] * on.ndim] * (len(tensors) - len(given))
    return [
        distribute_tensor(t.detach(), on, own, src_data_rank=None).requires_grad_(t.requires_grad)
        for t, own in zip(tensors, given, strict=True)
    ]


def gathered(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def results_and_gradients(function, *args):
    """As `tests.support.running.gradients`, with every DTensor gathered."""
    results = function(*args)
    results = [gathered(r) for r in ([results] if isinstance(results, torch.Tensor) else results)]
    leaves = [a for a in args if a.requires_grad]
    if not leaves:
        return results
    generator = torch.Generator().manual_seed(1)
    loss = sum((r * torch.randint(-4, 5, r.shape, generator=generator) / 4).sum() for r in results)
    return [*results, *map(gathered, torch.autograd.grad(loss, leaves))]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        scale = theirs.detach().abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * scale)
