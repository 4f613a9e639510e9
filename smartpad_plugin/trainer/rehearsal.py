"""Has the probe train on made-up samples by the very code that a step takes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..models.parts import text_config
from ..step.layout import Shape
from ..step.made_up import made_up_like
from ..step.passes import build_pass
from ..step.samples import Samples
from ..step.sides import by_side
from ..verify.checks import Checks, Verdict
from ..verify.rehearsal import Rehearsal
from . import bridge
from .batcher import Batcher

_COUNT = 101


@contextmanager
def rehearsing(
    checks: Checks, model: Any, real: Samples, sided: bool, batcher_of: Callable[[Verdict], Batcher]
) -> Iterator[Callable[[Verdict], str | None]]:
    """Yields what tells why a verdict's passes would not train as the host's micro-batch does."""
    trainer, rounding = checks.trainer, checks.probe_rounding
    samples = made_up_like(real, checks.probe_length(model), text_config(model).vocab_size)
    # A tiled MLP's gradient may be right for one row only. No sample then leaves its micro-batch.
    drawn = [1] if checks.facts.tiles() > 1 else list(range(len(samples.lengths)))
    everyone = list(range(len(drawn)))
    width = rounding.without_soft_rules().length(int(samples.lengths.max()))
    batch = build_pass(samples, Shape(drawn, width, None), checks.pad_id).inputs
    counts = trainer.model_accepts_loss_kwargs and checks.loss.unit == "token"
    count = torch.tensor(_COUNT, device=trainer.args.device) if counts else None

    def check(rehearsal: Rehearsal, verdict: Verdict) -> str | None:
        batcher = batcher_of(verdict)
        taken = batcher.take([batch], [count])
        assert taken is not None
        taken = replace(taken, blank_image=real.blank_image)
        layout = replace(replace(batcher, shares=bool(batcher.shares)).layout_of(taken), rounding=rounding)
        moves = verdict.decision.moves_samples
        groups = [everyone[1::2], everyone[::2]] if moves else [everyone]
        shapes = [layout.one_pass(taken.lengths, width * len(group), group) for group in groups]
        passes = batcher.build(taken, shapes, count, weighed=moves)
        return rehearsal.check([(batcher.running(each), each.weight if batcher.pairs else 1.0) for each in passes])

    with ExitStack() as stack:
        runnable = stack.enter_context(checks.running(model))
        loss_of = partial(bridge.loss_of, trainer, runnable, count=count)
        pairs, precise = checks.loss.unit == "pair", checks.is_precise(model)
        ids, given = samples.tokens["input_ids"], by_side(batch) if sided else batch
        yield partial(check, Rehearsal(runnable, loss_of, given, ids, precise, pairs, checks.compares_gradients))
