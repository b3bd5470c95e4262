"""Random changes to the body of a loop that `fusion_backend.recurrence` takes whole."""

import random

import pytest
import torch

import fusion_backend
from tests.support.properties import programs
from tests.support.recurrence.spellings import tensors
from tests.support.recurrence.steps import STEPS
from tests.support.running import INTERPRET, gradients

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor")]
with_seeds = pytest.mark.parametrize("seed", range(10))


def start(seed):
    rng = random.Random(seed)
    step, names = STEPS[rng.choice(["commuted", "einsum", "retention"])]
    *sequences, state = tensors(names, length=5, heads=3, keys=4, values=rng.choice([4, 6]))
    return rng, programs.Program(step, *(x[:, :1] for x in sequences), state), [*sequences, state]


def run_beside_eager(program, inputs):
    """Checks the results and gradients of a loop over `program`. Returns the report."""
    print(program)
    step, order, reports = program.module.forward, program.in_its_order(range(len(inputs))), []

    def loop(*given):
        *sequences, state = given
        results = []
        for t in range(sequences[0].shape[1]):
            own = [*(x[:, t : t + 1] for x in sequences), state]
            found = step(*(own[at] for at in order))
            result, state = sorted(found, key=lambda x: x.shape == given[-1].shape)
            results.append(result)
        return torch.stack(results, 1), state

    def fused(*given):
        reports.append(fusion_backend.explain(fusion_backend.recurrence(loop), options=INTERPRET)(*given))
        return reports[0].output

    ours, eager = gradients(fused, *inputs), gradients(loop, *inputs)
    for found, expected in zip(ours, eager, strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm()
    return reports[0]


@with_seeds
def test_a_respelt_loop_still_fuses(seed):
    rng, program, inputs = start(seed)
    for _ in range(rng.randint(2, 5)):
        assert program.change(programs.respell, rng)
    report = run_beside_eager(program, inputs)
    assert [match.pattern for match in report.matches] == ["recurrence"], report


@with_seeds
def test_an_edited_loop_equals_eager(seed):
    rng, program, inputs = start(seed)
    kinds = [programs.edit_a_call, programs.edit_an_operand, programs.stop_its_gradient_to_one_user]
    while not program.history:
        program.change(rng.choice(kinds), rng)
    run_beside_eager(program, inputs)
