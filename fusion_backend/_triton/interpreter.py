"""Runs Triton kernels on CPU tensors.

Triton's own interpreter does the work. It holds bfloat16 and float8 as raw bits and computes on
those, has no libdevice or inline PTX, rounds and treats NaN unlike a GPU in places, and lets a kernel touch
any memory. The patches here correct that, and last for one launch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.compiler.code_generator  # noqa: F401  (imported under the patches, it would keep them)
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter as triton_interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from fusion_backend._triton import ptx

_PACKED = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    "pow": np.power,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "popc": np.vectorize(lambda bits: (int(bits) & 0xFFFFFFFF).bit_count()),
    "ffs": np.vectorize(lambda bits: (int(bits) & -int(bits)).bit_length()),
}
_REDUCTIONS: dict[Any, np.ufunc] = {
    tl.standard._sum_combine.fn: np.add,
    tl.standard._or_combine.fn: np.bitwise_or,
    tl.standard._elementwise_max.fn: np.fmax,
    tl.standard._elementwise_min.fn: np.fmin,
}
_lock = threading.RLock()  # The interpreter patches `triton.language` for the whole process.


class DeviceAssertError(IndexError, RuntimeError):
    """An index is out of range. Eager PyTorch raises one or the other, by op."""


def run(kernel: JITFunction, grid: tuple[int, ...], arguments: Sequence[Any], asserts: bool = True) -> None:
    """Without `asserts`, `tl.device_assert` does nothing."""
    memory = [a.base if isinstance(a, TensorDescriptor) else a for a in arguments]
    with (
        _lock,
        _corrected([a for a in memory if isinstance(a, torch.Tensor)], asserts),
        np.errstate(all="ignore"),
    ):
        try:
            _interpreted(kernel.fn)[grid](*map(_detached, arguments))
        except InterpreterError as error:
            if isinstance(error.__cause__, DeviceAssertError):
                raise DeviceAssertError(f"{error.__cause__} in the kernel {kernel.__name__}") from None
            raise


def _assert(condition: TensorHandle, message: str) -> None:
    if not condition.data.all():
        raise DeviceAssertError(message)


def _detached(argument: Any) -> Any:
    if isinstance(argument, TensorDescriptor):
        return dataclasses.replace(argument, base=argument.base.detach())
    return argument.detach() if isinstance(argument, torch.Tensor) else argument


@functools.cache
def _interpreted(function: Callable[..., Any]) -> InterpretedFunction:
    return InterpretedFunction(function)


def _remembering(function: Callable[..., Any], key_of: Callable[..., Any]) -> Callable[..., Any]:
    """Remembers results. Triton works these out for every operation, which takes a third of a kernel's time."""
    known: dict[Any, Any] = {}

    def remembered(*args: Any) -> Any:
        if (key := key_of(*args)) is None:
            return function(*args)
        return known[key] if key in known else known.setdefault(key, function(*args))

    return remembered


def _shape(values: Sequence[Any], fields: Any = None) -> tuple[int, ...] | None:
    sizes = tuple([value.value if type(value) is tl.constexpr else value for value in values])
    return sizes if fields is None and all(type(size) is int for size in sizes) else None


_np_dtype = _remembering(triton_interpreter._get_np_dtype, lambda kind: kind.name)
_type_of_tuple = _remembering(tl.core._type_for_tuple_values, _shape)


def _numbers(handle: TensorHandle) -> np.ndarray:
    if (dtype := _PACKED.get(handle.dtype.scalar)) is None:
        return handle.data
    bits = np.array(handle.data, order="C").view(f"int{8 * dtype.itemsize}")
    return torch.from_numpy(bits).view(dtype).float().numpy()


def _handle(numbers: np.ndarray, kind: Any) -> TensorHandle:
    storage = _np_dtype(kind)
    if (dtype := _PACKED.get(kind)) is None:
        return TensorHandle(numbers.astype(storage, copy=False), kind)
    exact = torch.from_numpy(np.array(numbers, dtype=np.float32, order="C"))
    if dtype.itemsize == 1:  # The hardware's conversions to float8 saturate.
        exact = exact.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return TensorHandle(
        exact.to(dtype).view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(storage), kind
    )


def _saturated(numbers: np.ndarray, kind: Any) -> TensorHandle:
    """Floats as a GPU makes integers of them: NaN gives 0, and what is out of range the nearest limit."""
    limits = np.iinfo(_np_dtype(kind))
    whole = np.nan_to_num(numbers.astype(np.float64)).clip(limits.min, None)
    return TensorHandle(np.where(whole >= limits.max, limits.max, whole.astype(limits.dtype)), kind)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


@contextlib.contextmanager
def _corrected(tensors: Sequence[torch.Tensor], asserts: bool) -> Iterator[None]:
    builder = triton_interpreter.interpreter_builder
    original = type(builder)
    spans = [_span(tensor) for tensor in tensors if tensor.numel()]

    def convert(source: TensorHandle, kind: Any, rounding: Any = None) -> TensorHandle:
        numbers = _numbers(source)
        if source.dtype.is_floating() and kind.scalar in (tl.int32, tl.int64, tl.uint32):
            return _saturated(numbers, kind.scalar)
        nearest = _handle(numbers, kind.scalar)
        if getattr(rounding, "name", None) == "RTZ":  # One step back, in the bits of the magnitude.
            bits = nearest.data.view(f"uint{kind.scalar.primitive_bitwidth}")
            bits = bits - (np.abs(_numbers(nearest)) > np.abs(numbers)).astype(bits.dtype)
            return TensorHandle(bits.view(nearest.data.dtype), kind.scalar)
        return nearest

    def unary_op(operand: TensorHandle, op: Any) -> TensorHandle:
        return _handle(op(_numbers(operand)), operand.dtype.scalar)

    def fma(x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return _handle(_numbers(x).astype(np.float64) * _numbers(y) + _numbers(z), z.dtype.scalar)

    def clamp(x: TensorHandle, low: TensorHandle, high: TensorHandle, nans: Any) -> TensorHandle:
        greater, lesser = (np.maximum, np.minimum) if nans == tl.PropagateNan.ALL else (np.fmax, np.fmin)
        return binary_op(binary_op(x, low, greater), high, lesser)

    def reduce(self: Any, inputs: Sequence[Any]) -> Any:
        if (function := _REDUCTIONS.get(self.combine_fn.fn)) is None:
            return reduce_as_triton(self, inputs)
        kind = inputs[0].dtype
        result = function.reduce(_numbers(inputs[0].handle), axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(_handle(np.asarray(result), kind).data.reshape(result.shape), kind)

    def as_tensor(argument: Any) -> Any:
        made = as_tensor_in_triton(argument)
        if isinstance(argument, int):  # From 2³¹ on it would be an int64 held in 32 bits.
            made.handle = _handle(made.handle.data, made.dtype)
        return made

    def binary_op(left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
        result = op(_numbers(left), _numbers(right))
        return TensorHandle(result, tl.int1) if result.dtype == bool else _handle(result, left.dtype.scalar)

    def dot(a: TensorHandle, b: TensorHandle, total: TensorHandle, precision: Any, *_: Any) -> TensorHandle:
        if a.dtype == tl.float32 and precision.name == "TF32":  # The tensor cores ignore the low 13 bits.
            a, b = (TensorHandle((x.data.view(np.int32) & -8192).view(np.float32), x.dtype) for x in (a, b))
        # In order along K, as the hardware sums: BLAS would pick its order by the tile's shape.
        product = np.einsum("...mk,...kn->...mn", *(_numbers(x).astype(np.float64) for x in (a, b)))
        return _handle(product + total.data, total.dtype.scalar)

    def checked(access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            addresses, mask = np.broadcast_arrays(args[0].data, np.asarray(args[mask_at].data, bool))
            addresses = addresses[mask]
            if addresses.size and not any(a <= addresses.min() and addresses.max() < b for a, b in spans):
                raise IndexError("the kernel touches memory outside its arguments")
            return access(builder, *args, **kwargs)

        return call

    def elementwise(function: Callable[..., np.ndarray]) -> Any:
        def call(*args: Any) -> Any:
            args = tl.broadcast(*args) if len(args) == 2 else args
            result = function(*(arg.handle.data for arg in args))
            return tl.tensor(_handle(result, args[0].dtype), args[0].type)

        return call

    def inline_asm(asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int) -> Any:
        kinds = dtype if isinstance(dtype, tuple | list) else [dtype]
        storage = [_np_dtype(kind) for kind in kinds]
        results = ptx.run(asm, constraints, [arg.handle.data for arg in args], storage, pack)
        tensors = tuple(
            tl.tensor(TensorHandle(data, kind), args[0].type.with_element_ty(kind))
            for data, kind in zip(results, kinds, strict=True)
        )
        return tensors if kinds is dtype else tensors[0]

    def call_jitted(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    patch_lang, as_tensor_in_triton = triton_interpreter._patch_lang, triton_interpreter._implicit_cvt
    reduce_as_triton = triton_interpreter.ReduceOps.apply_impl

    def patch_language(function: Callable[..., Any]) -> Any:
        scope = patch_lang(function)
        triton_interpreter._patch_builtin(tl.core, builder, scope)  # `tl.sum` and its kin call these.
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        for name, member in vars(tl.standard).items():
            if isinstance(member, JITFunction) and hasattr(tl.tensor, name):
                scope.set_attr(tl.tensor, name, functools.partialmethod(member.fn))
        return scope

    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    with (
        mock.patch.multiple(
            builder,
            create=True,
            options=dataclasses.replace(
                builder.options,
                allowed_dot_input_precisions=precisions,
                sanitize_overflow=False,
                debug=asserts,
            ),
            create_assert=_assert,
            cast_impl=convert,
            create_fp_to_fp=convert,
            binary_op=binary_op,
            unary_op=unary_op,
            create_fma=fma,
            create_clampf=clamp,
            create_maxnumf=functools.partial(binary_op, op=np.fmax),
            create_minnumf=functools.partial(binary_op, op=np.fmin),
            create_dot=dot,
            get_bf16=lambda value: _handle(np.array([value]), tl.bfloat16),
            create_masked_load=checked(original.create_masked_load, 1),
            create_masked_store=checked(original.create_masked_store, 2),
        ),
        mock.patch.multiple(libdevice, **{name: elementwise(f) for name, f in _LIBDEVICE.items()}),
        mock.patch.object(tl, "inline_asm_elementwise", inline_asm),
        mock.patch.object(JITFunction, "__call__", call_jitted),
        mock.patch.object(triton_interpreter.ReduceOps, "apply_impl", reduce),
        mock.patch.multiple(
            triton_interpreter, _patch_lang=patch_language, _implicit_cvt=as_tensor, _get_np_dtype=_np_dtype
        ),
        mock.patch.object(tl.core, "_type_for_tuple_values", _type_of_tuple),
    ):
        yield
