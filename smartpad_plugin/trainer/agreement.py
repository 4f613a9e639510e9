"""Stops a run whose ranks have made different plans.

The ranks talk through torch's key-value store. A collective would hang if one of them ran without smartpad.
"""

import json
from dataclasses import asdict

import torch.distributed as dist

from ..config.settings import Settings
from ..device.ranks import appear, has_peers
from ..errors import ConfigError
from ..planning.plan import Plan
from ..private.of_torch import store
from ..protocols import Trainer

# Wrapping the model in one of these is collective, and every rank has published its plan before that.
_SYNCHRONISED = ("DistributedDataParallel", "DeepSpeedEngine")
SHORT_WAIT = 30
_LONG_WAIT = 1800
_REMEDY = "Give every rank the same config, model, environment variables and smartpad plugins."


class Agreement:
    def __init__(self) -> None:
        self._own = ""

    def publish(self, plan: Plan, settings: Settings) -> None:
        if not has_peers():
            return
        rounding = {f"rounding.{name}": value for name, value in asdict(plan.rounding).items()}
        chosen = {"pad_to_multiple_of": plan.pad_to_multiple_of, "batching": plan.batching}
        given = {f"the setting {name}": value for name, value in settings.model_dump().items()}
        self._own = json.dumps({**chosen, **rounding, **given})
        store().set(_key(_turn(advance=0), dist.get_rank()), self._own)

    def check(self, trainer: Trainer) -> None:
        """Rank 0 compares and tells the others, so the store's traffic grows only with the number of ranks."""
        if not has_peers():
            return
        turn = _turn(advance=1) - 1
        synchronised = type(trainer.model_wrapped).__name__ in _SYNCHRONISED
        seconds = SHORT_WAIT if synchronised else min(trainer.args.ddp_timeout, _LONG_WAIT)
        if dist.get_rank() == 0:
            differences = (self._difference(turn, rank, seconds) for rank in range(1, dist.get_world_size()))
            verdict = next(filter(None, differences), "")
            store().set(_key(turn, "verdict"), json.dumps(verdict))
        elif _read(_key(turn, 0), seconds) is None:
            verdict = _absent(0)
        else:
            verdict = json.loads(_read(_key(turn, "verdict"), _LONG_WAIT) or '"rank 0 gave no answer"')
        if verdict:
            raise ConfigError(f"the ranks do not agree on a plan: {verdict}. {_REMEDY}")

    def _difference(self, turn: int, rank: int, seconds: int) -> str | None:
        published = _read(_key(turn, rank), seconds)
        if published is None:
            return _absent(rank)
        ours, theirs = json.loads(self._own), json.loads(published)
        for name, value in ours.items():
            if theirs.get(name) != value:
                return f"{name} is {value} on rank 0 and {theirs.get(name)} on rank {rank}"
        return None


def _absent(rank: int) -> str:
    return f"rank {rank} has made none, so smartpad is switched off or not installed there"


def _turn(advance: int) -> int:
    """A process may train several times, and the store outlives each trainer."""
    return int(store().add(f"smartpad/turn/{dist.get_rank()}", advance))


def _key(turn: int, name: int | str) -> str:
    return f"smartpad/{turn}/{name}"


def _read(key: str, seconds: int) -> str | None:
    return str(store().get(key).decode()) if appear([key], seconds) else None
