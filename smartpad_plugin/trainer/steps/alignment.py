"""Aligns tensors at the model's input, for trainers that build them anew after the collator.

The model gets padded rows, and the trainer gets outputs of the length that it passed in.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

import torch
from torch import nn

from ...data.collation.align import align_batch
from ...data.collation.formats import per_token, plain_mask
from ...models.parts import find_model, unwrap_model
from ...passes.build import AnyPass, HostPass, Pass
from ...planning.rounding import Rounding
from ...protocols import Trainer
from ..attachment import Attachment

_MODELS = ("model_wrapped", "model", "ref_model", "reward_model")


def round_completions(attachment: Attachment) -> None:
    """TRL's trainers that generate join a prompt to a completion, and round each of them by an attribute."""
    options, rounding = vars(attachment.trainer), attachment.plan.rounding
    rounding = rounding.without_soft_rules() if attachment.sees_padding else rounding
    if "pad_to_multiple_of" in options and not rounding.learned_positions:
        own = attachment.sees_padding and rounding.hard_multiple and options["pad_to_multiple_of"]
        options["pad_to_multiple_of"] = lcm(own or 1, rounding.multiple)


@contextmanager
def aligning(attachment: Attachment, step_pass: AnyPass | None = None) -> Iterator[None]:
    """Around the trainer's step on a pass, or around any other code of the host's that calls its models."""
    built = step_pass if isinstance(step_pass, Pass) else None
    rounding, sharded = attachment.plan.rounding, attachment.facts.sharding.in_effect or (built and built.group)
    # A token loss gets the collator's batch as it is, and a shard is aligned before it is cut.
    if attachment.info.loss.unit == "token" or attachment.plan.packing or sharded:
        yield
        return
    if built:  # A pass has met the soft rules as far as they were worth it.
        rounding = replace(rounding, multiple=rounding.kernel_multiple)
    elif attachment.sees_padding:
        rounding = rounding.without_soft_rules()
    with ExitStack() as stack:
        for module, inner in _hooked_modules(attachment.trainer, attachment.facts.compiled).items():
            hook = AlignmentHook(rounding, attachment.pad_id, inner)
            stack.enter_context(module.register_forward_pre_hook(hook.pad, with_kwargs=True, prepend=not inner))
            stack.enter_context(module.register_forward_hook(hook.trim, prepend=inner))
        yield


def as_the_host(attachment: Attachment, batch: Any) -> HostPass:
    """Take back the soft rules' padding from a batch that was collated before padding could be seen."""
    plain = isinstance(batch, Mapping) and not (attachment.facts.host_layout or attachment.plan.packing)
    if not (attachment.padded_too_far and plain) or (mask := plain_mask(batch)) is None:
        return HostPass(batch)
    rounding, longest = attachment.configured.rounding, int(mask.any(0).cumsum(0).argmax()) + 1
    if (required := rounding.without_soft_rules()) is rounding or rounding.length(longest) != mask.shape[1]:
        return HostPass(batch)
    cut = {**batch, **{name: values[..., :longest] for name, values in per_token(batch)}}
    multiple = lcm(required.multiple, attachment.facts.host_multiple)
    align_batch(cut, replace(required, multiple=multiple, kernel_multiple=multiple), attachment.pad_id, 0, left=None)
    return HostPass(cut)


def _hooked_modules(trainer: Trainer, compiled: bool) -> dict[Any, bool]:
    """Each model, and also its backbone, which fused losses call directly. A compiler would trace a hook there."""
    modules = {}
    for model in (getattr(trainer, name, None) for name in _MODELS):
        if isinstance(model, nn.Module) and (own := find_model(model)) and not own.config.is_encoder_decoder:
            if not compiled:
                modules[own.base_model] = True
            if not (compiled and model is trainer.model and model is not getattr(trainer, "model_wrapped", model)):
                modules[model] = False
    return modules


@dataclass
class AlignmentHook:
    _rounding: Rounding
    _pad_id: int
    _inner: bool
    _padded: tuple[int, int, int] | None = None

    def pad(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._padded = None
        ids: Any = args[0] if args else kwargs.get("input_ids")
        if len(args) > 1 or not torch.is_tensor(ids) or ids.ndim != 2 or _uses_cache(module, kwargs):
            return None
        rows, length = ids.shape
        # A flattened row reaches the backbone with its boundaries fixed, and may be aligned to the base alone.
        if self._rounding.holds(length) or (self._inner and not length % self._rounding.kernel_multiple):
            return None
        batch = {name: value for name, value in {**kwargs, "input_ids": ids}.items() if value is not None}
        align_batch(batch, self._rounding, self._pad_id, 0, left=None)
        if (padded := batch["input_ids"].shape[1]) == length:  # The soft rules have given way.
            return None
        if isinstance(kept := batch.get("logits_to_keep"), int) and kept:
            batch["logits_to_keep"] = kept + padded - length
        self._padded = rows, length, padded
        return (), {**kwargs, **batch}

    def trim(self, module: nn.Module, args: Any, output: Any) -> Any:
        return None if self._padded is None else _trim("", output, *self._padded)


def _uses_cache(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Generation keeps keys and values by position, and never runs a backward pass."""
    wanted = kwargs.get("use_cache")
    if wanted is None:
        wanted = getattr(unwrap_model(module).config, "use_cache", False)
    generating = any(kwargs.get(name) is not None for name in ("past_key_values", "cache_position"))
    return generating or (bool(wanted) and not torch.is_grad_enabled())


def _trim(name: str, value: Any, rows: int, length: int, padded: int) -> Any:
    if isinstance(value, Mapping):
        return type(value)(**{key: _trim(key, item, rows, length, padded) for key, item in value.items()})
    if type(value) in (tuple, list):
        return type(value)(_trim(name, item, rows, length, padded) for item in value)
    if not torch.is_tensor(value):
        return value
    if name == "router_logits" and len(value) == rows * padded:
        return value.view(rows, padded, -1)[:, :length].flatten(0, 1)
    # Logits of three dimensions run along the sequence, or its end. Those of two are a classifier's.
    along = value.ndim == 3 if name == "logits" else value.shape[:2] == (rows, padded)
    return value[:, : length - padded] if along else value
