"""Notices that a run has changed in something that the rules read. It is cheap enough for every step."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

from torch.utils.hooks import RemovableHandle
from transformers.loss import loss_utils

from ..models.hooks import Hook, find_hooks
from ..models.parts import find_model, models_of, text_config, unwrap_model, wrappers_of
from ..private.of_models import ADAPTER_STATE, LOSS_FUNCTION
from ..private.of_torch import children_of
from ..protocols import Trainer
from .loss import step_methods

_OF_TRAINERS: tuple[str, ...] = ("state", "model", "ref_model", "optimizer", "compute_loss_func", "label_smoother")
_OF_TRAINERS += ("neftune_noise_alpha", "aux_loss_enabled", "loss_type", "cpo_alpha", "model_accepts_loss_kwargs")
_METHODS, _OF_PEFT = ("forward", "loss_function"), ("active_adapter", *ADAPTER_STATE)
_OF_MODULES = (*_METHODS, *_OF_PEFT, LOSS_FUNCTION, "router_aux_loss_coef", "gradient_checkpointing")

_Source = tuple[Mapping[str, Any], Sequence[str] | None]
"""Where to look, and at which names. None stands for all."""


class Changes:
    def __init__(self, read_only_packages: Sequence[str]) -> None:
        self._read_only_packages = read_only_packages
        self._found: list[Hook] = []
        self._sources: list[_Source] = []
        self._seen: list[Any] = []
        self._next_hook = -1
        """torch numbers its hooks, so nobody has added one as long as this is the next number."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Changes, (self._read_only_packages,)  # A copy of the trainer looks for itself.

    @property
    def hooks(self) -> list[Hook]:
        """Those of the last scan that have not been removed."""
        return [hook for hook in self._found if hook.key in hook.table]

    def noticed(self, trainer: Trainer, training: bool) -> bool:
        """Return whether anything differs from the last call."""
        if RemovableHandle.next_id != self._next_hook:
            self.scan(trainer)
        now = self._fingerprint(trainer, training)
        if len(now) == len(self._seen) and all(map(is_, now, self._seen)):
            return False
        self.scan(trainer)
        self._sources = list(_sources(trainer))
        self._seen = self._fingerprint(trainer, training)
        return True

    def scan(self, trainer: Trainer) -> None:
        self._found = find_hooks(models_of(trainer, trainer.model), self._read_only_packages)
        self._next_hook = RemovableHandle.next_id

    @contextmanager
    def own_hooks(self) -> Iterator[None]:
        """The hooks that smartpad and the engines add within a step need no scan."""
        scanned = RemovableHandle.next_id == self._next_hook
        yield
        self._next_hook = RemovableHandle.next_id if scanned else self._next_hook

    def _fingerprint(self, trainer: Trainer, training: bool) -> list[Any]:
        found = [training, type(trainer), *getattr(trainer, "loss_types", ())]
        found += [part for own in trainer.callback_handler.callbacks for part in (own, vars(own).get("on_substep_end"))]
        found += [part for hook in self.hooks for part in (sys.intern(hook.name), hook.place, hook.only_watches)]
        for source, names in self._sources:
            found += source.values() if names is None else map(source.get, names)
        return found


def _sources(trainer: Trainer) -> Iterator[_Source]:
    methods = step_methods(type(trainer))
    yield from ((vars(trainer), (*_OF_TRAINERS, *methods)), (vars(trainer.args), None))
    yield vars(trainer.accelerator), ("backward",)
    yield from ((vars(cls), methods) for cls in type(trainer).__mro__[:-1])
    for model in filter(find_model, models_of(trainer, trainer.model)):
        own = unwrap_model(model)
        for module in filter(None, (*wrappers_of(model), own, own.base_model, own.get_output_embeddings())):
            yield from ((vars(module), _OF_MODULES), (vars(type(module)), _METHODS), (children_of(module), None))
        yield from ((vars(config), None) for config in (own.config, text_config(model)))
    yield from ((loss_utils.LOSS_MAPPING, None), (vars(loss_utils), ("fixed_cross_entropy",)))
