"""Random changes to programs that fuse. A seed fixes the program, its inputs and the changes.

`-m slow` runs more seeds. A failure prints the changes and the code.
"""

import itertools

import pytest
import torch

from fusion_backend import explain
from fusion_backend.testing import assert_accurate, in_float64
from tests.support.properties import programs, subjects
from tests.support.properties.subjects import FAMILIES, loops, projection, start, with_seeds
from tests.support.running import INTERPRET, gradients

pytestmark = pytest.mark.usefixtures("without_inductor")


def run_beside_eager(subject, program):
    """Checks the results, their strides and gradients, and the arguments afterwards. Returns the report."""
    print(program)
    reports = []

    def fused(*arguments):
        reports.append(explain(program.module.forward, options=INTERPRET)(*arguments))
        return reports[0].output

    def outcome(function, *arguments):
        results = []
        if not any(argument.requires_grad for argument in arguments):
            return function(*arguments), arguments

        def noting(*arguments):
            results.extend(function(*arguments))
            return [*results, *(argument * 1 for argument in arguments if argument.requires_grad)]

        return results, gradients(noting, *arguments)

    with subject.registration:
        actual = outcome(fused, *program.arguments())
    expected = outcome(program.module.forward, *program.arguments())
    exact = in_float64(lambda *arguments: outcome(program.module.forward, *arguments), *program.arguments())
    assert_accurate(actual, expected, exact, rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert (ours.squeeze().stride(), ours.requires_grad) == (
            theirs.squeeze().stride(),
            theirs.requires_grad,
        )
    return reports[0]


@with_seeds([*FAMILIES, projection])
def test_respelt_code_still_fuses(family, seed):
    rng, subject, program = start(family, seed)
    for _ in range(rng.randint(2, 6)):
        assert program.change(programs.respell, rng, subject.unpromised)
    report = run_beside_eager(subject, program)
    assert sorted(match.pattern for match in report.matches) == sorted(subject.expected(program)), report


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        pytest.param(subjects.contraction, 14, id="a product scaled in place before its sum"),
        pytest.param(subjects.pre_step, 24, id="a respelt pre step"),
        pytest.param(subjects.relative, 31, id="a respelt relative"),
        pytest.param(subjects.decoding, 31, id="keys decoded by an einsum that sums nothing"),
        pytest.param(subjects.decoding, 91, id="values weighed by an einsum and a mean"),
        pytest.param(subjects.head, 13, id="logits flattened and back"),
    ],
)
def test_respellings_that_take_a_rule_of_their_own(family, seed):
    test_respelt_code_still_fuses(family, seed)


@with_seeds(FAMILIES, quick=1)
def test_code_respelt_with_einops_still_fuses(family, seed):
    rng, subject, program = start(family, seed)
    for _ in range(rng.randint(2, 4)):
        assert program.change(programs.respell_with_einops, rng, subject.unpromised)
    report = run_beside_eager(subject, program)
    assert sorted(match.pattern for match in report.matches) == sorted(subject.expected(program)), report


def edited(family, seed):
    rng, subject, program = start(family, seed, trains=0.3)
    kinds = [*programs.EDIT_KINDS, programs.stop_its_gradient]
    edits = rng.randint(1, 2)
    while len(program.history) < edits:
        program.change(rng.choice(kinds), rng)
    program.change(programs.respell, rng)
    return subject, program


def is_ill_conditioned(program):
    """Whether the exact results magnify a small change of the inputs over ten times. Most programs do so once or twice.

    An edit may divide by a number near 0. A single rounding then makes up the whole error, ours or eager's.
    """

    def exact(change):
        generator = torch.Generator().manual_seed(0)

        def moved(tensor):
            noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64)
            return tensor * (1 + change * noise) if tensor.dtype == torch.float64 else tensor

        return in_float64(lambda *own: program.module.forward(*map(moved, own)), *program.arguments())

    pairs = zip(exact(0), exact(1e-7), strict=True)
    return any((a - b).norm() > 1e-6 * a.norm() for a, b in pairs if a.dtype == torch.float64)


@with_seeds([*FAMILIES, loops, projection])
def test_edited_code_equals_eager(family, seed):
    draws = (edited(family, own) for own in itertools.count(seed, 1000))
    run_beside_eager(*next(drawn for drawn in draws if not is_ill_conditioned(drawn[1])))


@with_seeds(FAMILIES, quick=1, seeds=12)
@pytest.mark.quick(4)
def test_detaches_casts_and_extra_results_equal_eager(family, seed):
    rng, subject, program = start(family, seed, trains=1)
    changes = rng.randint(1, 3)
    while len(program.history) < changes:
        program.change(rng.choice(programs.TRAINING_KINDS), rng)
    narrow = rng.choice([torch.bfloat16, torch.float16])
    if rng.random() < 0.3:
        program.store_inputs_in(narrow)
    if rng.random() < 0.4:
        program.cast_results_to(narrow)
    run_beside_eager(subject, program)
