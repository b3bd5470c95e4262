"""Plays a tape on real tensors in float64, with every op that is not smooth distorted.

Two smooth functions that agree on random inputs agree everywhere. A `clamp` is not smooth: it may do nothing in
every trial. So each such op gets a ripple that depends on its input, and then acts on all data. The function and the
recurrence can then agree only if both apply that op to the same value, as they do in a hole.
"""

from __future__ import annotations

import functools
import string
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusion_backend._torch import aten_calls
from fusion_backend.arguments import FLOATS
from fusion_backend.ir.term import COMPARISONS
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.recurrence.limits import Kind, Meeting, Meetings, ValueRange
from fusion_backend.patterns.recurrence.tape import Slot, Step, Tape, TensorLayout


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVES = _names(
    "alias detach view _unsafe_view permute transpose t expand select slice squeeze unsqueeze clone _to_copy copy "
    "split split_with_sizes unbind cat stack constant_pad_nd repeat flip diagonal diag_embed tril triu fill zero "
    "select_scatter slice_scatter index index_select index_put gather"
)
ROW_OPS = _names("sum mean linalg_vector_norm _softmax _log_softmax")
_SMOOTH = _names(
    "add sub rsub mul div neg reciprocal addcmul lerp exp exp2 log log2 pow where masked_fill sum mean cumsum cumprod "
    "prod mm bmm addmm baddbmm mv dot linalg_solve_triangular linalg_inv_ex _linalg_solve_ex"
)
_UNTAGGED_POINTWISE = _names(
    "masked_fill log_sigmoid_forward elu gelu leaky_relu softplus mish hardtanh rsub"
)
_FACTORIES = _names("full eye arange scalar_tensor lift_fresh_copy")
_LOGIC = _names("logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or")
_SELECTIONS = _names("where masked_fill")
_RIPPLE = 0.004
_TINY = 1e-4  # An epsilon, or a coefficient this small, may have no effect on a trial that a comparison could see.
_LARGE_PRODUCT = 2**20  # elements

Observer = Callable[[Step, Sequence[torch.Tensor]], None]


def is_pointwise(step: Step) -> bool:
    op = aten_calls.out_of_place(step.op)
    return torch.Tag.pointwise in op.tags or step.name in _UNTAGGED_POINTWISE or step.name == "_to_copy"


def is_distorted(step: Step) -> bool:
    if not step.is_data:
        return False
    given, dtype = step.named, step.results[0].layout.dtype
    if step.name in ("_to_copy", "copy"):
        source = step.operands[-1].layout.dtype
        return dtype not in (*FLOATS, torch.float64, source) and source != torch.bool
    if step.name in ("add", "sub", "rsub", "mul", "div") and isinstance(given["other"], int | float):
        size = abs(given["other"])
        if size > 1 / _TINY or 0 < size < _TINY:
            return True
    if step.name == "pow" and isinstance(given["exponent"], float):
        return not given["exponent"].is_integer()
    if step.name in ("log", "log2"):  # The trials' inputs are positive.
        return True
    if step.name in _SELECTIONS:  # By data, it would pass for a product, which does not hide a NaN.
        return given[_condition(step)].is_data
    return bool(given.get("rounding_mode")) or step.name not in MOVES | _SMOOTH


def apply(step: Step, tensors: Sequence[torch.Tensor], device: torch.device, *, dim_shift: int = 0) -> Any:
    """The step on `tensors`, out of place. Data that is boolean or integer is a float here, of any value."""
    if step.results[0].layout.dtype.is_floating_point and step.name not in MOVES | _SELECTIONS:
        tensors = [tensor.double() for tensor in tensors]  # Positions would give float32.
    args, kwargs = shifted(step, tensors, dim_shift)
    if "device" in kwargs or step.name in _FACTORIES:
        kwargs["device"] = device
    if step.name == "lift_fresh_copy":
        return args[0].to(device, _wide(step.results[0]), copy=True)
    if "dtype" in kwargs or step.name in _FACTORIES:
        kwargs["dtype"] = _wide(step.results[0])
    op = aten_calls.out_of_place(step.op)
    if not is_distorted(step):
        return op(*args, **kwargs)
    settings = [value for value in step.named.values() if isinstance(value, int | float | str | torch.dtype)]
    frequency = 20 + zlib.crc32(repr((step.name, settings)).encode()) / 2**28
    if step.name in ROW_OPS:
        result = op(*args, **kwargs)
        return result + _RIPPLE * _wave(result, frequency)
    terms = [tensor.double().nan_to_num(None, 0.0, 0.0) / (at + 1) for at, tensor in enumerate(tensors)]
    wave = _wave(functools.reduce(torch.add, terms), frequency)
    if step.name in _SELECTIONS:
        return _blended(step, args) + _RIPPLE * wave
    if step.results[0].layout.dtype == torch.bool:
        return 0.25 + 0.5 * wave
    result = op(*args, **kwargs)
    return (result[0] if isinstance(result, tuple) else result) + _RIPPLE * wave


def _blended(step: Step, args: Sequence[Any]) -> torch.Tensor:
    """A selection by data. A constant is bounded, or a fill of -inf would swamp every element."""
    given = {
        name: value if isinstance(slot, Slot) and slot.is_data else _bounded(value)
        for (name, slot), value in zip(step.named.items(), args, strict=True)
    }
    share, chosen, other = (
        given[name]
        for name in (("condition", "self", "other") if step.name == "where" else ("mask", "value", "self"))
    )
    return share * chosen + (1 - share) * other


def _bounded(constant: Any) -> Any:
    wide = torch.as_tensor(constant, dtype=torch.float64)
    return wide.nan_to_num(1.0).asinh().asinh()


def _wave(tensor: torch.Tensor, frequency: float) -> torch.Tensor:
    """It slows down for large values, or it would magnify their rounding."""
    return (frequency * tensor.asinh()).sin().square()


def shifted(step: Step, tensors: Sequence[Any], dim_shift: int) -> tuple[list[Any], dict[str, Any]]:
    """The step's arguments, for operands that have `dim_shift` more leading dimensions."""
    args, kwargs = step.arguments(tensors)
    if dim_shift and step.name in ROW_OPS:
        dims, at = step.named["dim"], list(step.named).index("dim")
        moved = [dim + dim_shift * (dim >= 0) for dim in ([dims] if isinstance(dims, int) else dims)]
        args[at] = moved[0] if isinstance(dims, int) else moved
    return args, kwargs


def play(
    tape: Tape, inputs: Sequence[torch.Tensor], observe: Observer | None = None
) -> list[torch.Tensor | None]:
    """The function's results. `observe` sees the operands of each step that computes on data."""
    device = inputs[0].device
    values = {
        number: _laid_out(*pair) for number, pair in enumerate(zip(inputs, tape.arguments, strict=True))
    }
    last_use = {
        slot.number: at for at, step in enumerate(tape.steps) for slot in (*step.results, *step.operands)
    }
    last_use |= {slot.number: len(tape.steps) for slot in tape.results if slot}
    done = -1
    for at, step in enumerate(tape.steps):
        if at > done:
            tensors = [values[slot.number] for slot in step.operands]
            if observe and step.is_data and (step.name not in MOVES or is_distorted(step)):
                observe(step, tensors)
            if _is_summed_at_once(tape.steps[at : at + 2], last_use, at):
                total, done = tape.steps[at + 1].results[0], at + 1
                values[total.number] = _laid_out(_contracted(tensors, tape.steps[at + 1]), total.layout)
            else:
                _run(step, tensors, values, device)
        for slot in (*step.operands, *step.results):
            if last_use[slot.number] == at:
                values.pop(slot.number, None)
    return [slot and values[slot.number] for slot in tape.results]


def meetings_of(tape: Tape) -> Meetings:
    """The limits that the function's integers, sizes and positions meet. It computes nothing on data."""
    meetings, device = Meetings(tape.meetings), torch.device("cpu")
    values: dict[int, torch.Tensor] = {}
    needed = _needed_for_limits(tape)
    for step in tape.steps:
        for at, (kind, value, limit) in enumerate(_bounds(step)):
            meetings.add((step.place, step.name, at), Meeting.of(kind, step.source, value, limit))
        if step in needed:
            tensors = [values[slot.number] for slot in step.operands]
            for at, meeting in enumerate(_position_meetings(step, tensors) if _has_limit(step) else ()):
                meetings.add((step.place, step.name, "positions", at), meeting)
            _run(step, tensors, values, device)
    return meetings


def _run(
    step: Step, tensors: list[torch.Tensor], values: dict[int, torch.Tensor], device: torch.device
) -> None:
    is_known = step.name in MOVES | _SMOOTH | ROW_OPS or is_pointwise(step)
    picks_by_data = step.name in ("index", "index_select", "index_put", "gather") and any(
        slot.is_data and not slot.layout.dtype.is_floating_point for slot in step.operands
    )
    if step.is_data and (picks_by_data or not is_known or step.op is torch.ops.aten.view.dtype):
        raise Unfusable(f"{step.source} calls `{step.name}` on data, which no recurrence does.")
    if step.is_data and aten_calls.writes(step.op) and (dtype := step.operands[0].layout.dtype) not in FLOATS:
        raise Unfusable(f"{step.source} writes data into a tensor of {dtype}, which no recurrence does.")
    if aten_calls.writes(step.op) and not is_distorted(step) and step.name != "masked_fill":
        args, kwargs = step.arguments(tensors)
        step.op(*args, **kwargs)
    elif aten_calls.writes(step.op):
        tensors[0].copy_(apply(step, tensors, device))
    else:
        result = apply(step, tensors, device)
        for slot, tensor in zip(
            step.results, result if isinstance(result, tuple | list) else [result], strict=False
        ):
            is_view = step.op.is_view or step.name == "_unsafe_view"
            values[slot.number] = tensor if is_view else _laid_out(tensor, slot.layout)


def _condition(step: Step) -> str:
    return "condition" if step.name == "where" else "mask"


def _wide(slot: Slot) -> torch.dtype:
    return torch.float64 if slot.is_data or slot.layout.dtype.is_floating_point else slot.layout.dtype


def _laid_out(tensor: torch.Tensor, layout: TensorLayout) -> torch.Tensor:
    """With the strides that later views were recorded for."""
    if tensor.stride() == layout.strides:
        return tensor
    return tensor.new_empty_strided(layout.shape, layout.strides).copy_(tensor)


def _is_summed_at_once(steps: Sequence[Step], last_use: dict[int, int], at: int) -> bool:
    """Whether these two steps are a matrix product, written as a large broadcast product and its sum."""
    if [step.op for step in steps] != [torch.ops.aten.mul.Tensor, torch.ops.aten.sum.dim_IntList]:
        return False
    [product], factors = steps[0].results, steps[0].operands
    is_large = torch.Size(product.layout.shape).numel() > _LARGE_PRODUCT
    is_summed = steps[1].operands[0].number == product.number and last_use[product.number] == at + 1
    are_floats = [factor.layout.dtype.is_floating_point for factor in factors] == [True, True]
    return is_large and is_summed and are_floats and bool(steps[1].named["dim"])


def _contracted(factors: Sequence[torch.Tensor], total: Step) -> torch.Tensor:
    letters = string.ascii_lowercase[: len(total.operands[0].layout.shape)]
    kept = "".join(letter for letter in letters if letter not in [letters[dim] for dim in total.named["dim"]])
    left, right = (letters[len(letters) - factor.dim() :] for factor in factors)
    return torch.einsum(f"{left},{right}->{kept}", *factors).reshape(total.results[0].layout.shape)


def _has_limit(step: Step) -> bool:
    """Whether it is a step on positions that is neither smooth nor logic."""
    if step.is_data:
        return False
    if step.name in ("_to_copy", "copy"):
        source, target = step.operands[-1].layout.dtype, step.results[0].layout.dtype
        wide = (*FLOATS, torch.float64, *(() if source.is_floating_point else (torch.int64, torch.int32)))
        return source not in (target, torch.bool) and target not in wide
    is_plain = step.name in MOVES | _SMOOTH | _FACTORIES and not step.named.get("rounding_mode")
    is_logic = step.name in _LOGIC and step.operands[0].layout.dtype == torch.bool
    return not (is_plain or is_logic)


def _needed_for_limits(tape: Tape) -> set[Step]:
    """The steps on positions, if any of them has a limit. A later step may write to what an earlier one made."""
    return {step for step in tape.steps if not step.is_data} if any(map(_has_limit, tape.steps)) else set()


def _position_meetings(step: Step, tensors: Sequence[torch.Tensor]) -> Iterator[Meeting]:
    given = dict(zip(step.named, step.arguments(tensors)[0], strict=False))
    if not tensors or not tensors[0].numel():
        return
    value, kind, limits = tensors[0].double(), Kind.BOUND, [0]
    if step.name in COMPARISONS or step.name in ("maximum", "minimum"):
        limits = [given["other"]]
    elif step.name in ("clamp", "clamp_min", "clamp_max"):
        limits = [given[end] for end in ("min", "max") if given.get(end) is not None]
    elif step.name in ("remainder", "fmod", "floor_divide", "div") and "other" in given:
        kind, limits = Kind.MODULUS, [given["other"]]
    elif step.name not in ("abs", "relu", "sign") and not (
        step.results[0].layout.dtype == torch.bool and step.name == "_to_copy"
    ):
        kind = Kind.NUMBER
    for limit in (torch.as_tensor(limit, dtype=torch.float64) for limit in limits):
        spans = [ValueRange(*map(float, x.nan_to_num(0.0).aminmax())) for x in (value, limit, value - limit)]
        yield Meeting(kind, step.source, spans[0], spans[1], spans[2], True)


def _bounds(step: Step) -> Iterator[tuple[Kind, int, int]]:
    """The sizes that the step sets against a number: past that, it may cut off or keep something else."""
    if step.name not in MOVES or not step.operands:
        return
    given, shape = step.named, step.operands[0].layout.shape
    if step.name in ("slice", "slice_scatter", "select", "select_scatter"):
        for end in ("start", "end", "index"):
            bound = abs(given.get(end) or 0)
            yield Kind.BOUND, shape[given["dim"]], bound if bound < 2**62 else 0
        yield Kind.MODULUS, shape[given["dim"]], given.get("step", 1)
    elif step.name == "split":
        yield Kind.MODULUS, shape[given["dim"]], given["split_size"]
    elif step.name in ("tril", "triu", "diagonal", "diag_embed"):
        yield Kind.BOUND, max(shape[-2:]) - 1, abs(given.get("diagonal") or given.get("offset") or 0)
    elif step.name == "constant_pad_nd":
        for at, amount in enumerate(given["pad"]):
            yield Kind.BOUND, shape[-1 - at // 2], abs(amount)
    elif step.name == "cat" and step.is_data:
        sizes = [
            (slot.is_data, slot.layout.shape[given["dim"]])
            for slot in step.operands
            if all(slot.layout.shape)
        ]
        yield (
            Kind.BOUND,
            sum(n for is_data, n in sizes if is_data),
            sum(n for is_data, n in sizes if not is_data),
        )
