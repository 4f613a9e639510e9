"""Brings the ranks to one answer for each check of the probe, also where the check fails on some of them."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ..errors import SmartPadError
from ..run import RankZeroLog

T = TypeVar("T")

WAIT_FOR_PEERS = 30
"""Seconds. Ranks that meet the same error meet it within one forward pass of each other."""


@dataclass(frozen=True)
class Ranks:
    log: RankZeroLog
    share_weights: bool
    """Whether they gather the model's weights together in each forward pass."""

    def agreed(self, check: Callable[[], str | None]) -> str | None:
        """The first reason that `check` gives on any rank. Collective."""
        failure: Exception | None = None
        try:
            reason = check()
        except Exception as error:  # Whatever a model raises here, the host's layout may still work.
            failure = error
            reason = f"the probe failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]})"
        if not has_peers():
            return reason
        if failure:
            self.log.from_this_rank(str(reason))
        if not _all_arrive(wait=failure is not None):
            raise _stopped(dist.get_rank(), reason) from failure
        answers = from_every_rank((reason, failure is not None))
        failed = [rank for rank, (_, raised) in enumerate(answers) if raised]
        # A rank that has left a forward pass early may hold other weights than the rest, and would gather others.
        if failed and self.share_weights and len(failed) < len(answers):
            raise _stopped(failed[0], answers[failed[0]][0]) from failure
        return next((reason for reason, _ in answers if reason), None)


def has_peers() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def from_every_rank(value: T) -> list[T]:
    if not has_peers():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def store() -> Any:
    return dist.distributed_c10d._get_default_store()  # torch has no public way to it.


def appear(keys: list[str], seconds: int) -> bool:
    try:
        store().wait(keys, timedelta(seconds=seconds))
    except RuntimeError:
        return False
    return True


def _all_arrive(wait: bool) -> bool:
    """Through the store, because the others may be waiting in a collective that this rank has left."""
    turn = store().add(f"smartpad/check/{dist.get_rank()}", 1)
    keys = [f"smartpad/check/{turn}/{rank}" for rank in range(dist.get_world_size())]
    store().set(keys[dist.get_rank()], "")
    return not wait or appear(keys, WAIT_FOR_PEERS)


def _stopped(rank: int, reason: str | None) -> SmartPadError:
    return SmartPadError(
        f"on rank {rank}, {reason}, and the other ranks cannot go on without it. Mend that error, or set "
        "`smartpad.batching: host` and `pad_to_multiple_of` to a number, which run no probe."
    )
