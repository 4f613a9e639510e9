"""smartpad's host-neutral core.

Names load on first use, so that planning a run never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config.facts import Fp8 as Fp8
    from .config.facts import RunConfig as RunConfig
    from .config.facts import RunFacts as RunFacts
    from .config.facts import Sharding as Sharding
    from .config.model import ModelShape as ModelShape
    from .config.settings import Settings as Settings
    from .data.collation.collator import SmartPadCollator as SmartPadCollator
    from .data.packing.bfd import Packs as Packs
    from .data.packing.bfd import pack as pack
    from .data.tokens import ensure_pad_token as ensure_pad_token
    from .errors import ConfigError as ConfigError
    from .errors import SmartPadError as SmartPadError
    from .hookspecs import hookimpl as hookimpl
    from .hooktypes import Constraint as Constraint
    from .hooktypes import Loss as Loss
    from .hooktypes import Medium as Medium
    from .hooktypes import ModelSupport as ModelSupport
    from .origins import read_only as read_only
    from .planning.plan import Plan as Plan
    from .planning.planner import make_plan as make_plan
    from .toolkit import create_padding_mask as create_padding_mask
    from .toolkit import create_position_ids as create_position_ids
    from .toolkit import length_sorted_batches as length_sorted_batches
    from .toolkit import pad_sequences as pad_sequences
    from .toolkit import padding_ratio as padding_ratio
    from .trainer.attach import attach as attach

_EXPORTS = {
    "config.facts": "Fp8 RunConfig RunFacts Sharding",
    "config.model": "ModelShape",
    "config.settings": "Settings",
    "data.collation.collator": "SmartPadCollator",
    "data.packing.bfd": "Packs pack",
    "data.tokens": "ensure_pad_token",
    "errors": "ConfigError SmartPadError",
    "hookspecs": "hookimpl",
    "hooktypes": "Constraint Loss Medium ModelSupport",
    "origins": "read_only",
    "planning.plan": "Plan",
    "planning.planner": "make_plan",
    "toolkit": "create_padding_mask create_position_ids length_sorted_batches pad_sequences padding_ratio",
    "trainer.attach": "attach",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
