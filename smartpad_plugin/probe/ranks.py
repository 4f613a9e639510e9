"""Brings the ranks to one answer for each check of the probe, also where the check fails on some of them."""

from collections.abc import Callable
from dataclasses import dataclass
from traceback import walk_tb

import torch.distributed as dist

from ..device.memory import free_failed_pass, is_out_of_memory
from ..device.ranks import appear, from_every_rank, has_peers
from ..errors import SmartPadError
from ..private.of_torch import FORWARD_AND_BACKWARD, store
from ..run import RankZeroLog

WAIT_FOR_PEERS = 30
"""Seconds. Ranks that share weights run in step, so they meet the same error within a layer of each other."""
WAIT_FOR_INDEPENDENT_PEERS = 300
"""The others finish the whole check first, unless the model has a collective of its own."""
_CALLS_OTHERS = (*FORWARD_AND_BACKWARD, "loss_of", "prepared_loss_of")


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
            if _is_ours(error):
                self.log.own_error(error)
            said = str(error).strip().partition("\n")[0][:160]
            reason, failure = f"the probe failed ({type(error).__name__}: {said})", error
        if is_out_of_memory(failure):
            _drop_tracebacks(failure)
            free_failed_pass()
        if not has_peers():
            return reason
        if failure:
            self.log.from_this_rank(str(reason))
        seconds = WAIT_FOR_PEERS if self.share_weights else WAIT_FOR_INDEPENDENT_PEERS
        if cause := _meet(_on_rank(dist.get_rank(), reason) if failure else None, seconds):
            raise _stopped(cause) from failure
        answers = from_every_rank((reason, failure is not None))
        failed = [rank for rank, (_, raised) in enumerate(answers) if raised]
        # A rank that has left a forward pass early may hold other weights than the rest, and would gather others.
        if failed and self.share_weights and len(failed) < len(answers):
            raise _stopped(_on_rank(failed[0], answers[failed[0]][0])) from failure
        return next((reason for reason, _ in answers if reason), None)


def _drop_tracebacks(error: BaseException | None) -> None:
    """They hold every tensor of the failed pass."""
    while error:
        error.__traceback__, error = None, error.__context__


def _is_ours(error: Exception) -> bool:
    """Whether smartpad raised it by mistake. Otherwise it is a refusal, or comes from the model or the trainer."""
    frames = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in walk_tb(error.__traceback__)]
    last = max(index for index, (module, _) in enumerate(frames) if module.startswith("smartpad_plugin."))
    theirs = any(name in _CALLS_OTHERS or file.startswith(("transformers.", "trl.")) for file, name in frames[last:])
    return not (theirs or isinstance(error, NotImplementedError) or is_out_of_memory(error))


def _meet(failure: str | None, seconds: int) -> str | None:
    """The failure of a rank that has waited in vain for the others, or None.

    Through the store, because the others may be waiting in a collective that this rank has left. When its exit breaks
    that collective, they find the cause here, and do not take their own error for it.
    """
    turn = store().add(f"smartpad/check/{dist.get_rank()}", 1)
    keys = [f"smartpad/check/{turn}/{rank}" for rank in range(dist.get_world_size())]
    store().set(keys[dist.get_rank()], "")
    cause = f"smartpad/check/{turn}/cause"
    if failure and not appear(keys, seconds):
        store().set(cause, failure)
    return str(store().get(cause).decode()) if store().check([cause]) else None


def _on_rank(rank: int, reason: str | None) -> str:
    return f"on rank {rank}, {reason}"


def _stopped(cause: str) -> SmartPadError:
    return SmartPadError(
        f"{cause}, and the other ranks cannot go on without it. Fix that error, or set SMARTPAD_DISABLE=1."
    )
