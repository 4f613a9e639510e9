"""Has the probe train on a few real samples by the very code that a step takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ...device.ranks import from_every_rank
from ...models.parts import text_config, unwrap_model
from ...passes.build import build_pass
from ...patching import shadow_attr
from ...probe.findings import Findings
from ...probe.made_up import cut_from
from ...probe.pack_checks import IN_PART, Neighbours
from ...probe.probe import Checks
from ...probe.rehearsal import Rehearsal, as_it_is
from ...samples.packs import Form, PackReader
from ...samples.samples import Samples
from ...samples.sides import by_side
from ...step.layout import PassPlan
from .. import bridge
from .pass_builder import PassBuilder


@contextmanager
def rehearsing(
    checks: Checks, model: Any, real: Samples, sided: bool, builder_of: Callable[[Findings], PassBuilder]
) -> Iterator[Callable[..., str | None]]:
    """Yields what tells why the passes of some findings would not train as the host's micro-batch does."""
    rounding = checks.probe_rounding
    media = [medium.token for medium in checks.support_of(model).media]
    room = int(real.lengths.sum(axis=1).max()) if checks.is_frugal else real.host_positions
    samples = from_every_rank(cut_from(real, checks.probe_length(model), room, media))[0]
    samples, count = replace(samples, device=checks.trainer.args.device), checks.count
    everyone = list(range(len(samples.lengths)))
    width = rounding.without_soft_rules().length(int(samples.lengths.max()))
    batch = build_pass(samples, PassPlan(everyone, width, None), checks.pad_id).inputs

    def check(rehearsal: Rehearsal, findings: Findings, sharded: bool = False) -> str | None:
        builder = replace(builder_of(findings), packs=None)
        taken = builder.take([batch], count)
        assert taken is not None
        taken = replace(taken, blanks=real.blanks, pooled=sharded)  # They are the same on every rank.
        layout = replace(builder.layout, rounding=rounding, fixed_sizes=(), shares=bool(builder.layout.shares))
        builder, moves = replace(builder, layout=layout), findings.strategy.uses("regroup")
        passes = []
        for group in [everyone[1::2], everyone[::2]] if moves else [everyone]:
            part = taken.chosen(np.array(group), [len(group)])
            passes += builder.build(part, builder.plan(part, padded_size=width * len(group)).passes, weighed=moves)
        total = builder.group.total if builder.group and sharded else None
        return rehearsal.check([(partial(builder.run, each), builder.objective.scale(each)) for each in passes], total)

    ids = samples.tokens["input_ids"].to(samples.device)
    with checks.running(model) as runnable:
        yield partial(check, _rehearsal(checks, runnable, by_side(batch) if sided else batch, ids))


def rehearse_batch(checks: Checks, model: Any, builder: PassBuilder, batch: Any) -> str | None:
    """Why one of the host's own micro-batches would train otherwise as a pass, or None. Collective."""
    with checks.running(model) as runnable:
        ids = batch["input_ids"][batch["attention_mask"] != 0]
        return checks.agreed(partial(_check_batch, checks, runnable, builder, batch, ids))


def reading_of(checks: Checks, model: Any, builder: PassBuilder, form: Form) -> bool | str:
    """Whether the stock run keeps the samples of such a pack apart, or why passes could do neither. Collective."""
    rounding, device = checks.probe_rounding, checks.trainer.args.device
    layout = replace(builder.layout, rounding=rounding, shares=False)
    config, uncached = text_config(model), checks.training and unwrap_model(model).is_gradient_checkpointing
    # Checkpointing turns the cache off, in newer transformers only where there is a gradient, and the probe has none.
    with checks.running(model) as runnable, shadow_attr(config, **{"use_cache": False} if uncached else {}):
        loss_of = partial(bridge.loss_of, checks.trainer, runnable, count=checks.count)
        neighbours = Neighbours(runnable, loss_of, form, rounding.least_multiple, checks.is_precise(model), device)
        pack = neighbours.pack()

        def find_leak(twice: bool) -> str | None:
            return None if neighbours.are_apart(twice) else "they see each other"

        apart = not all(checks.agreed(partial(find_leak, twice)) for twice in (False, True))
        builder = replace(builder, layout=layout, packs=PackReader(-1, {form: apart}))

        def check() -> str | None:
            only, has_state = builder.in_place(pack, checks.count), checks.support_of(model).has_state
            reason = None if apart or not only else neighbours.check_whole(partial(builder.run, only), has_state)
            changed = _check_batch(checks, runnable, builder, pack, pack["input_ids"].flatten())
            return reason or (changed and (changed if apart else IN_PART))

        return checks.agreed(check) or apart


def _check_batch(checks: Checks, model: Any, builder: PassBuilder, batch: Any, ids: torch.Tensor) -> str | None:
    only = builder.in_place(batch, checks.count, insist=True)
    return _rehearsal(checks, model, batch, ids).check([(partial(builder.run, only), 1.0) if only else as_it_is(batch)])


def _rehearsal(checks: Checks, model: Any, batch: Any, ids: torch.Tensor) -> Rehearsal:
    loss_of = partial(bridge.loss_of, checks.trainer, model, count=checks.count)
    pairs, precise = checks.info.loss.unit == "pair", checks.is_precise(model)
    return Rehearsal(model, loss_of, batch, ids, precise, pairs, checks.compares_gradients)
