"""Has the probe train on a few real samples by the very code that a step takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ...device.ranks import from_every_rank
from ...models.parts import text_config, unwrap_model
from ...passes.build import Pass, build_pass
from ...patching import shadow_attr
from ...planning.strategy import Strategy
from ...probe.made_up import cut_from
from ...probe.pack_checks import IN_PART, Neighbours
from ...probe.probe import Probe
from ...probe.rehearsal import Rehearsal
from ...samples.packs import Form, PackReader
from ...samples.samples import Samples
from ...samples.sides import by_side
from ...step.layout import PassPlan
from .. import bridge
from .pass_builder import PassBuilder


@contextmanager
def rehearsing(
    probe: Probe, model: nn.Module, real: Samples, sided: bool, builder_of: Callable[[Strategy], PassBuilder]
) -> Iterator[Callable[..., str | None]]:
    """Yields what tells why the passes of a strategy would not train as the host's micro-batch does."""
    rounding = probe.small_rounding
    media = [medium.token for medium in probe.support_of(model).media]
    room = int(real.lengths.sum(axis=1).max()) if probe.is_frugal else real.host_positions
    samples = from_every_rank(cut_from(real, probe.longest_sample(model), room, media))[0]
    samples, count = replace(samples, device=probe.trainer.args.device), probe.count
    everyone = list(range(len(samples.lengths)))
    width = rounding.without_soft_rules().length(int(samples.lengths.max()))
    batch = build_pass(samples, PassPlan(everyone, width, None), probe.pad_id).inputs

    def check(rehearsal: Rehearsal, strategy: Strategy, sharded: bool = False) -> str | None:
        builder = replace(builder_of(strategy), packs=None)
        taken = builder.read([batch], count)
        assert taken is not None
        taken = replace(taken, blanks=real.blanks, pooled=sharded)  # They are the same on every rank.
        layout = replace(builder.layout, rounding=rounding, fixed_sizes=(), shares=bool(builder.layout.shares))
        builder, moves = replace(builder, layout=layout), strategy.uses("regroup")
        passes = []
        for group in [everyone[1::2], everyone[::2]] if moves else [everyone]:
            part = taken.chosen(np.array(group), [len(group)])
            passes += builder.build(part, builder.as_one_pass(part, width * len(group)), weighed=moves)
        total = builder.group.total if builder.group and sharded else None
        return rehearsal.check(passes, builder.setup, total)

    ids = samples.tokens["input_ids"].to(samples.device)
    with probe.running(model) as runnable:
        yield partial(check, _rehearsal(probe, runnable, by_side(batch) if sided else batch, ids))


def rehearse_batch(probe: Probe, model: nn.Module, builder: PassBuilder, batch: Any) -> str | None:
    """Why one of the host's own micro-batches would train otherwise as a pass, or None. Collective."""
    with probe.running(model) as runnable:
        ids = batch["input_ids"][batch["attention_mask"] != 0]
        return probe.agreed(_check_batch, probe, runnable, builder, batch, ids)


def reading_of(probe: Probe, model: nn.Module, builder: PassBuilder, form: Form) -> bool | str:
    """Whether the stock run keeps the samples of such a pack apart, or why passes could do neither. Collective."""
    rounding, device = probe.small_rounding, probe.trainer.args.device
    layout = replace(builder.layout, rounding=rounding, shares=False)
    config, uncached = text_config(model), probe.training and unwrap_model(model).is_gradient_checkpointing
    # Checkpointing turns the cache off, in newer transformers only where there is a gradient, and the probe has none.
    with probe.running(model) as runnable, shadow_attr(config, **{"use_cache": False} if uncached else {}):
        loss_of = partial(bridge.loss_of, probe.trainer, runnable, count=probe.count)
        neighbours = Neighbours(runnable, loss_of, form, rounding.least_multiple, probe.is_precise(model), device)
        pack = neighbours.pack()

        def find_leak(twice: bool) -> str | None:
            return None if neighbours.are_apart(twice) else "they see each other"

        apart = not all(probe.agreed(find_leak, twice) for twice in (False, True))
        builder = replace(builder, layout=layout, packs=PackReader(-1, {form: apart}))

        def check() -> str | None:
            only, has_state = builder.in_place(pack, probe.count), probe.support_of(model).has_state
            reason = None
            if isinstance(only, Pass) and not apart:
                reason = neighbours.check_whole(only, builder.setup, has_state)
            changed = _check_batch(probe, runnable, builder, pack, pack["input_ids"].flatten())
            return reason or (changed and (changed if apart else IN_PART))

        return probe.agreed(check) or apart


def _check_batch(probe: Probe, model: nn.Module, builder: PassBuilder, batch: Any, ids: torch.Tensor) -> str | None:
    only = builder.in_place(batch, probe.count, insist=True)
    return _rehearsal(probe, model, batch, ids).check([only], builder.setup)


def _rehearsal(probe: Probe, model: nn.Module, batch: Any, ids: torch.Tensor) -> Rehearsal:
    loss_of = partial(bridge.loss_of, probe.trainer, model, count=probe.count)
    pairs, precise = probe.info.loss.unit == "pair", probe.is_precise(model)
    return Rehearsal(model, loss_of, batch, ids, precise, pairs, probe.compares_gradients)
