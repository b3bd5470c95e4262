"""Compiles a `transformers` model in place."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache, PreTrainedModel

from fusion_backend import compiler
from fusion_backend._torch.marks import mark_constant, mark_static_address
from fusion_backend._torch.whole import Compiler
from fusion_backend.hf.caches import CheckedCache
from fusion_backend.report import Break

Model = TypeVar("Model", bound=PreTrainedModel)

_CUDA_GRAPHS = "triton.cudagraphs"
_is_running = contextvars.ContextVar("is_running", default=False)


def compile(model: Model, **compile_kwargs: Any) -> Model:
    """Makes `forward` and all of `generate`, prefill too, run under this backend, and returns `model` itself.

    `compile_kwargs` are those of `torch.compile`. Another call replaces them.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"hf.compile takes a transformers PreTrainedModel, not a {type(model).__name__}")
    if (named := compile_kwargs.pop("backend", "fusion")) not in ("fusion", compiler.backend):
        raise ValueError(f"hf.compile uses the fusion backend, not backend={named!r}")
    # `generate` calls an encoder on its own, and trainers call the model without its head.
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            forward = part.forward.__wrapped__ if isinstance(part.forward, Forward) else part.forward
            part.forward = Forward(forward, compile_kwargs)
    model.get_compiled_call = _AlreadyCompiled(model)
    # On a GPU, transformers 5.17 decodes with other code for experts than it trains with.
    vars(model).pop("_optimize_model_for_decode", None)
    if model.forward.is_invariant:
        model._optimize_model_for_decode = contextlib.nullcontext
    return model


class Forward:
    """Takes the place of a model's `forward`. It is no closure, so a copy of the model runs its own weights."""

    def __init__(self, forward: Callable[..., Any], compile_kwargs: dict[str, Any]) -> None:
        self.__wrapped__, self._compile_kwargs = forward, compile_kwargs  # `generate` reads the signature.
        ours, inductors = compiler.configure(compile_kwargs.get("mode"), compile_kwargs.get("options"))
        self.is_invariant = ours.batch_invariant
        complain = _warn if self.is_invariant else None
        settings = compile_kwargs | {"backend": compiler.backend}
        self._as_asked = self._without_cuda_graphs = Compiler(complain, **settings)
        self._has_cuda_graphs = bool(inductors.get(_CUDA_GRAPHS))
        if self._has_cuda_graphs:
            options = {**inductors, **(compile_kwargs.get("options") or {}), _CUDA_GRAPHS: False}
            self._without_cuda_graphs = Compiler(complain, **settings | {"mode": None, "options": options})

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.__wrapped__, self._compile_kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_nested():
            return self.__wrapped__(*args, **kwargs)
        return self._run(*args, **kwargs)

    @torch.compiler.disable  # Another `torch.compile` around the model must not take over, with other options.
    def _run(self, *args: Any, **kwargs: Any) -> Any:
        cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
        count = _token_count(args, kwargs)
        if isinstance(cache, CheckedCache):
            cache.check_room(count)
        # A CUDA graph overwrites its results at each replay, so it must not be the one to allocate a cache.
        is_step = cache is not None and count == 1 and cache.is_compileable and _is_filled(cache)
        run = self._as_asked if cache is None or is_step else self._without_cuda_graphs
        token = _is_running.set(True)
        try:
            result = run(self.__wrapped__, *args, **kwargs)
        finally:
            _is_running.reset(token)
        if self._has_cuda_graphs and cache is not None and cache.is_compileable and not is_step:
            _mark_static(cache)
        return result


class _AlreadyCompiled:
    """Takes the place of `get_compiled_call`, with which `generate` would compile its decode steps again."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def __call__(self, compile_config: Any = None) -> Callable[..., Any]:
        if compile_config is not None:
            warnings.warn("compile_config is ignored: the arguments of hf.compile hold instead", stacklevel=2)
        return self._model


def _is_nested() -> bool:
    return _is_running.get()


mark_constant(_is_nested)


def _warn(found: Break) -> None:
    warnings.warn(
        f"{found.source}: not batch invariant: some of the model runs uncompiled. {found.reason}",
        stacklevel=2,
    )


def _token_count(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    names = "decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds"
    given = (value for value in (*map(kwargs.get, names), *args[:1]) if isinstance(value, Tensor))
    return next((value.shape[1] for value in given if value.dim() > 1), 0)


def _layers(cache: Cache) -> list[Any]:
    if isinstance(cache, EncoderDecoderCache):
        return [*cache.self_attention_cache.layers, *cache.cross_attention_cache.layers]
    return cache.layers


def _is_filled(cache: Cache) -> bool:
    """Whether no layer has yet to allocate, as one of ours may after `reset`."""
    return all(
        getattr(layer, "is_initialized", True) and not getattr(layer, "is_fresh", False)
        for layer in _layers(cache)
    )


def _mark_static(cache: Cache) -> None:
    """A static cache does this itself when it allocates, but not inside a graph."""
    for layer in _layers(cache):
        for value in vars(layer).values():
            if isinstance(value, Tensor):
                mark_static_address(value)
