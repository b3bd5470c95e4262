"""Answers an offer: identifies the function once for each kind of call, and has Dynamo guard what that assumed."""

from __future__ import annotations

import collections
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend._torch import eager, fake_tensors, symints
from fusion_backend._torch.modes import Modes
from fusion_backend._torch.pytree import tree_flatten
from fusion_backend.codegen.device import UnsupportedGpuError, describe, why_no_kernels
from fusion_backend.matching.surgery import memory_order
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.offers import Offer, Replacement
from fusion_backend.patterns.recurrence import dimensions, writing
from fusion_backend.patterns.recurrence.comparing import Subject
from fusion_backend.patterns.recurrence.identifying import Identity, identify
from fusion_backend.patterns.recurrence.surroundings import Surroundings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Answer:
    """The layers of a model, and its graphs for other sizes, share one."""

    key: Any
    shapes: Sequence[tuple[int, ...]]
    surroundings: Surroundings
    found: Identity | str

    def covers(self, key: Any, shapes: Sequence[tuple[int, ...]]) -> bool:
        if self.key != key or not self.surroundings.is_unchanged():
            return False
        if isinstance(self.found, str):
            return self.shapes == shapes
        dims = self.found.dimensions
        batch, length = (dimensions.size_at(shapes, choice) for choice in (dims.batch, dims.time))
        was_one = dimensions.size_at(self.shapes, dims.time) == 1
        is_alike = (
            (length == 1) == was_one and (batch > 1) == dims.has_batch and length % self.found.multiple == 0
        )
        return is_alike and dims.resized(self.shapes, batch, length) == shapes


_answers: collections.deque[_Answer] = collections.deque(maxlen=64)


def take(offer: Offer) -> Replacement | str:
    """What replaces the call, or why it is traced as it is."""
    leaves, structure = tree_flatten((offer.args, offer.kwargs))
    tensors = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())
    try:
        _check_tensors(tensors, offer)
        if isinstance(found := _answer(offer, leaves, structure, tensors).found, str):
            return found
        if changed := [
            name for holder, name in found.surroundings.places if offer.tracer.is_changed(holder, name)
        ]:
            return f"it reads `{changed[0]}`, which the compiled code has changed. Pass it as an argument to fuse."
        _guard_sizes(tensors, found)
    except Unfusable as error:
        return str(error)
    offer.tracer.guard(
        found.surroundings.is_unchanged, "what a recurrence reads besides its arguments is unchanged"
    )
    return Replacement(writing.graph_of(found, tensors), tensors)


def _check_tensors(tensors: Sequence[torch.Tensor], offer: Offer) -> None:
    if not tensors or not all(map(fake_tensors.is_fake, tensors)):
        raise Unfusable(
            "it takes no tensor, a tensor subclass, or a tensor under torch.func. Pass plain tensors to fuse."
        )
    if eager.in_forward_mode():
        raise Unfusable("the kernels have no forward-mode gradient. Differentiate in reverse mode to fuse.")
    if not all(eager.hint(size) for tensor in tensors for size in tensor.shape):
        raise Unfusable("one of its sizes is 0, or is read from a tensor's data.")
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise Unfusable("its tensors are on several devices. Move them to one GPU to fuse.")
    [device] = devices
    if reason := why_no_kernels(device, offer.options.interpret):
        raise Unfusable(reason)
    try:
        describe(device)
    except UnsupportedGpuError as error:
        raise Unfusable(f"{error}.") from None


def _answer(offer: Offer, leaves: list[Any], structure: Any, tensors: list[torch.Tensor]) -> _Answer:
    positions = {id(tensor): at for at, tensor in enumerate(tensors)}
    places = [positions.get(id(leaf)) for leaf in leaves]
    others = [leaf for leaf, place in zip(leaves, places, strict=True) if place is None]

    def call(*given: torch.Tensor) -> Any:
        own = [leaf if place is None else given[place] for leaf, place in zip(leaves, places, strict=True)]
        args, kwargs = structure.unflatten(own)
        result = offer.function(*args, **kwargs)
        after, shape = tree_flatten((args, kwargs))
        if shape != structure or any(a is not b for a, b in zip(own, after, strict=True)):
            raise Unfusable(
                "it changes a list or a dict that it is given. Return the value instead, to fuse."
            )
        return result

    subject = Subject(
        call,
        [offer.function, *others],
        [tuple(map(eager.hint, tensor.shape)) for tensor in tensors],
        [memory_order(tensor) for tensor in tensors],
        [tensor.dtype for tensor in tensors],
        [tensor.requires_grad for tensor in tensors],
        tensors[0].device,
        Modes.current(),
    )
    constants = [
        repr(x) if isinstance(x, int | float | str | None | torch.dtype) else _Same(x) for x in subject.roots
    ]
    kinds = subject.orders, subject.dtypes, subject.need_gradients, subject.device, subject.modes
    key = structure, places, constants, kinds, torch.get_default_dtype()
    if known := next((answer for answer in _answers if answer.covers(key, subject.shapes)), None):
        return known
    found = _identified(subject)
    surroundings = Surroundings(subject.roots) if isinstance(found, str) else found.surroundings
    answer = _Answer(key, subject.shapes, surroundings, found)
    if not surroundings.has_tensors:  # Those must not outlive the user's model.
        _answers.append(answer)
    return answer


def _identified(subject: Subject) -> Identity | str:
    try:
        return identify(subject)
    except Unfusable as error:
        return str(error)
    except Exception as error:  # An op has no float64 form, say. That must cost the user only speed.
        log.debug("a trial failed", exc_info=error)
        return f"a trial of it in float64 failed ({type(error).__name__}: {str(error).strip()[:120]})."


@dataclass(frozen=True, eq=False)
class _Same:
    """Equal only for the very same object."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _guard_sizes(tensors: Sequence[torch.Tensor], found: Identity) -> None:
    """Only the batch and the length stay symbolic."""
    shapes, dims = [tensor.shape for tensor in tensors], found.dimensions
    batch, length = (dimensions.size_at(shapes, choice) for choice in (dims.batch, dims.time))
    fixed = [
        n
        for shape, *own in zip(shapes, dims.batch, dims.time, strict=True)
        for dim, n in enumerate(shape)
        if dim not in own
    ]
    if any(map(symints.is_declared, fixed)):
        raise Unfusable(
            "a size other than its batch and its length is marked as dynamic. Leave that static to fuse."
        )
    for size in fixed:
        symints.guard_value(size)
    for shape, resized in zip(shapes, dims.resized(shapes, batch, length), strict=True):
        for size, same in zip(shape, resized, strict=True):
            symints.guard_value(size == same)
    for condition in (batch == 1, length == 1, length % found.multiple == 0):
        symints.guard_value(condition)
