"""Compiles a `transformers` model in place."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from fusion_backend import compiler, offers
from fusion_backend._torch import replicas, tracing
from fusion_backend._torch.marks import mark_constant
from fusion_backend._torch.whole import Compiler
from fusion_backend.hf import recurrences, steps
from fusion_backend.hf.allocation import Allocator
from fusion_backend.hf.caches import CheckedCache
from fusion_backend.hf.masks import DeferredMasks, MaskMaker, with_masks
from fusion_backend.hf.training import LossOnly, make_input_hooks_traceable
from fusion_backend.listening import warn_of_lost_invariance
from fusion_backend.options import CUDA_GRAPHS, asks_for_invariance
from fusion_backend.report import COMPILED_APART, Break, definition_of
from fusion_backend.scoped import setting

Model = TypeVar("Model", bound=torch.nn.Module)

_HEAD_OUTSIDE = (
    "The model is called without its head, and a head that the caller applies has other bits than `generate`. "
    "Take the logits from the whole model."
)
# Inductor would add up the residual anew in each norm, and store every fourth sum: nine kernels where three do.
_ALIKE_LAYERS = {"realize_reads_threshold": 1}
_is_running = contextvars.ContextVar("is_running", default=False)


def compile(model: Model, *, return_logits: bool = True, **compile_kwargs: Any) -> Model:
    """Makes `forward` and all of `generate`, prefill too, run under this backend, and returns `model` itself.

    Decode steps over a static cache replay CUDA graphs, unless the options have `"triton.cudagraphs": False`.
    `model` is a `PreTrainedModel` or a `PeftModel`. Unless `return_logits`, a call with `labels` in training mode
    returns None for its logits, so that the head fuses. `compile_kwargs` are those of `torch.compile`. Another call
    replaces the arguments.
    """
    base: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    if not isinstance(base, PreTrainedModel):
        raise TypeError(
            f"hf.compile takes a PeftModel or a transformers PreTrainedModel, not a {type(base).__name__}"
        )
    if not isinstance(return_logits, bool):
        raise TypeError(f"return_logits takes True or False, not {return_logits!r}")
    _compile(base, return_logits, compile_kwargs)
    return model


def _compile(model: PreTrainedModel, return_logits: bool, compile_kwargs: dict[str, Any]) -> None:
    if (named := compile_kwargs.pop("backend", "fusion")) not in ("fusion", compiler.backend):
        raise ValueError(f"hf.compile uses the fusion backend, not backend={named!r}")
    encoder = model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else None
    # `generate` calls an encoder on its own, and trainers call the model without its head.
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            forward = part.forward.__wrapped__ if isinstance(part.forward, Forward) else part.forward
            forward = forward.__wrapped__ if isinstance(forward, LossOnly) else forward
            if part is model and not return_logits:
                forward = LossOnly(model, forward)
            # Every decode step reads the encoder's result, which the first step's CUDA graph would overwrite.
            may_replay = part is not encoder
            lacks_head = part is not model and part is model.base_model and _has_head(model)
            _install(part, Forward(part, forward, compile_kwargs, may_replay, lacks_head))
    if encoder is None and isinstance(getattr(model, "create_masks_for_generate", None), MaskMaker | None):
        model.create_masks_for_generate = MaskMaker(model, model.forward)
    make_input_hooks_traceable(model)
    vars(model).pop("_optimize_model_for_decode", None)  # An earlier call may have set it.
    if model.forward.is_invariant:
        _keep_one_experts_implementation(model)


def _keep_one_experts_implementation(model: PreTrainedModel) -> None:
    """On a GPU, `transformers` swaps the experts' grouped products for code that may round elsewhere.

    5.17 does so in every decode step. 5.27's default, "auto", does so for few tokens on some GPUs.
    """
    model._optimize_model_for_decode = contextlib.nullcontext
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.config._experts_implementation == "auto":
            # Not through the setter, which would overwrite the choice in each sub-config.
            part.config._experts_implementation_internal = "grouped_mm"


def _has_head(model: PreTrainedModel) -> bool:
    return model.get_output_embeddings() is not None


def _install(model: PreTrainedModel, forward: Forward) -> None:
    model.forward, model.get_compiled_call = forward, _AlreadyCompiled(model)
    replicas.on_replica(model, _install_in_replica)


def _install_in_replica(model: PreTrainedModel, replica: PreTrainedModel) -> None:
    if isinstance(model.forward, Forward):
        _install(replica, model.forward.moved(model, replica))


class Forward:
    """Takes the place of a model's `forward`. It is no closure, so a copy of the model runs its own weights."""

    def __init__(
        self,
        model: PreTrainedModel,
        forward: Callable[..., Any],
        compile_kwargs: dict[str, Any],
        may_replay: bool = True,
        lacks_head: bool = False,
    ) -> None:
        """Unless `may_replay`, no call runs as a CUDA graph. `lacks_head` marks the model inside one with a head."""
        self.__wrapped__ = forward  # `generate` reads the signature.
        self._compile_kwargs, self._may_replay = compile_kwargs, may_replay
        self._model, self._lacks_head = model, lacks_head
        self._allocator, self._keeps_weights = Allocator(model), True
        self._parameters, self._source = [*inspect.signature(forward).parameters], definition_of(forward)
        ours, inductors = compiler.configure(compile_kwargs.get("mode"), compile_kwargs.get("options"))
        self.is_invariant = ours.batch_invariant
        complain = warn_of_lost_invariance if self.is_invariant else None
        settings = compile_kwargs | {"backend": compiler.backend}
        self._as_asked = Compiler(complain, **settings)
        # Inductor's global configuration may turn CUDA graphs on too, now or later.
        options = {**inductors, **(compile_kwargs.get("options") or {})}
        options = ({} if self.is_invariant else _ALIKE_LAYERS) | options
        settings |= {"mode": None, "options": options | {CUDA_GRAPHS: False}}
        self._without_cuda_graphs = self._replaying = Compiler(complain, **settings)
        if options.get(CUDA_GRAPHS, compile_kwargs.get("mode") != "max-autotune-no-cudagraphs"):
            settings |= {"backend": compiler.replaying_backend, "options": options | {CUDA_GRAPHS: True}}
            self._replaying = Compiler(complain, **settings)

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._compile_kwargs, self._may_replay, self._lacks_head
        return Forward, (self._model, self.__wrapped__, *settings)

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` reads this of a module's `forward`."""
        return inspect.unwrap(self.__wrapped__).__code__

    def moved(self, model: PreTrainedModel, replica: PreTrainedModel) -> Forward:
        """The `Forward` of a replica of `model`. It shares the graphs, because each step has new replicas."""
        twin = object.__new__(Forward)
        vars(twin).update(vars(self))
        twin.__wrapped__ = _rebound(self.__wrapped__, model, replica)
        return twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_inlined(self.is_invariant, self._source):
            return self._through(_call, args, kwargs)
        return self._run(*args, **kwargs)

    def _through(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(kwargs.get("attention_mask"), DeferredMasks):
            return run(with_masks, self.__wrapped__, *args, **kwargs)
        return run(self.__wrapped__, *args, **kwargs)

    # Another `torch.compile` around the model must not take over, with other options.
    @torch.compiler.disable(reason=COMPILED_APART)
    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self._lacks_head and self.is_invariant:
            warn_of_lost_invariance(Break(self._source, _HEAD_OUTSIDE))
        cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
        with setting(_is_running, True), offers.offering(recurrences.pattern_for):
            if cache is not None:
                return self._over(cache, args, kwargs)
            return self._through(
                self._as_asked if self._may_replay else self._without_cuda_graphs, args, kwargs
            )

    def _over(self, cache: Cache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        batch, count = self._tokens(given, args)
        if isinstance(growing := steps.parts(cache)[0], CheckedCache):
            growing.check_room(count)
        # A CUDA graph holds the cache's addresses, so it must not be the one to allocate them.
        is_settled = self._may_replay and count == 1 and steps.is_settled(cache)
        if is_settled and self._keeps_weights and steps.repeats(cache, given):
            with self._with_varying_lengths(cache):
                return self._through(self._replaying, args, kwargs)
        if cache.is_compileable:
            self._keeps_weights = steps.keeps_weights_in_place(self._model)
        if count == 1 and self._compile_kwargs.get("dynamic") is None:
            steps.mark_growing(cache, given)
        with (
            self._allocator.allocating(cache, batch),
            self._with_varying_lengths(cache) if count == 1 else contextlib.nullcontext(),
        ):
            result = self._through(self._as_asked if is_settled else self._without_cuda_graphs, args, kwargs)
        steps.mark_static(cache)
        return result

    def _with_varying_lengths(self, cache: Cache) -> contextlib.AbstractContextManager[None]:
        is_automatic = self._compile_kwargs.get("dynamic") is None
        return steps.with_varying_lengths(cache) if is_automatic else contextlib.nullcontext()

    def _tokens(self, given: dict[str, Any], args: tuple[Any, ...]) -> tuple[int, ...]:
        """The batch, and how many tokens the call adds to its cache. Both are 0 if the arguments do not say."""
        if "decoder_input_ids" in self._parameters:
            inputs = [given.get("decoder_input_ids"), given.get("decoder_inputs_embeds")]
        else:
            inputs = [given.get("input_ids"), given.get("inputs_embeds"), *args[:1]]
        return next((x.shape[:2] for x in inputs if isinstance(x, Tensor) and x.dim() > 1), (0, 0))


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _rebound(
    forward: Callable[..., Any], model: PreTrainedModel, replica: PreTrainedModel
) -> Callable[..., Any]:
    if isinstance(forward, LossOnly):
        return LossOnly(replica, _rebound(forward.__wrapped__, model, replica))
    is_bound = inspect.ismethod(forward) and forward.__self__ is model
    return types.MethodType(forward.__func__, replica) if is_bound else forward  # type: ignore[attr-defined]


class _AlreadyCompiled:
    """Takes the place of `get_compiled_call`, with which `generate` would compile its decode steps again."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def __call__(self, compile_config: Any = None) -> Callable[..., Any]:
        if compile_config is not None:
            warnings.warn("compile_config is ignored: the arguments of hf.compile hold instead", stacklevel=2)
        return self._model


def _is_inlined(is_invariant: bool, source: str) -> bool:
    """Whether the call is part of another graph: that of the model around it, or one that may not break."""
    if _is_running.get():
        return True
    if (options := tracing.whole_graph_options()) is None:
        return False
    if is_invariant and not asks_for_invariance(options):
        reason = (
            "An export, or a torch.compile with fullgraph=True, traces it without the options of hf.compile."
        )
        warn_of_lost_invariance(Break(source, reason))
    return True


mark_constant(_is_inlined)
