"""Turns a trainer's micro-batches into passes, once the probe has shown how that can be done on its model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ...data.packing.collator import PACK_FIELDS
from ...device.ranks import all_reduce_max
from ...errors import ConfigError
from ...models.loss.objective import Objective, Reader
from ...models.runner import ModelSetup
from ...passes.build import AnyPass, HostPass, Pass, build_pass
from ...passes.shards import SequenceGroup
from ...planning.strategy import Strategy
from ...samples.fetch import fetch
from ...samples.packs import PackReader, with_dense_mask_read
from ...samples.samples import Samples, Unsuitable
from ...step.layout import PassPlan, StepLayout
from ...step.plan import Limits, Pool, StepPlan, plan_step
from ..attachment import Attachment
from .alignment import as_the_host

_SHRINKAGE = 0.75


class Step(NamedTuple):
    """One rank's part of a step, as planned and as built."""

    samples: Samples
    planned: list[PassPlan]
    passes: list[Pass]


class HostBatches:
    """For a strategy that makes no passes of its own."""

    setup = ModelSetup()

    def __init__(self, attachment: Attachment, strategy: Strategy) -> None:
        self.attachment, self.strategy = attachment, strategy

    def in_place(self, batch: Any, count: Any = None) -> HostPass:
        return as_the_host(self.attachment, batch)


@dataclass(frozen=True)
class PassBuilder:
    attachment: Attachment
    strategy: Strategy
    layout: StepLayout
    setup: ModelSetup
    reader: Reader
    packs: PackReader | None = None
    group: SequenceGroup | None = None
    needs_labels: bool = False
    """In an evaluation, a micro-batch without labels is left to the host. As a pass it would count as a loss of 0."""

    @property
    def objective(self) -> Objective:
        return self.setup.objective

    def read(self, batches: Sequence[Any], count: Any = None, own_counts: Sequence[Any] = ()) -> Samples | None:
        """Waits for the device once. The trainer has one `count` of labels for all batches, `own_counts`, or none."""
        read = self.reader
        if self.packs:
            batches = list(map(with_dense_mask_read, batches)) if self.layout.flatten else batches
            read = partial(self.packs.read if self.layout.flatten else self.packs.read_whole, read)
        batches, (count, *own_counts) = fetch(batches, [count, *own_counts])
        try:
            samples = self.objective.read(read, batches, own_counts or [count] * len(batches))
            if self.needs_labels and not samples.labels_by_micro_batch().all():
                raise Unsuitable(
                    "an evaluation batch has no label, so its loss is not a number. Check the length limit."
                )
        except Unsuitable as reason:
            self.attachment.run.log.info(f"some batches keep the host's layout: {reason}")
            return None
        return replace(
            samples, device=self.attachment.trainer.args.device, count=None if count is None else float(count)
        )

    def pool(self, samples: Samples | None) -> Samples | None:
        """The samples of this rank's Ulysses group, or None if they run unsharded. Collective."""
        pooled = self.group.pool(samples, self.objective.weighs_labels) if self.group else None
        if self.group and pooled is None:
            self.attachment.run.log.warning(
                "some steps are not sharded, because they hold images, or micro-batches that differ in size or weight."
            )
        return pooled

    def limits(self, drawn: Samples | None, allow: Callable[[int], int]) -> Limits | None:
        """None on every rank unless they have equally many packs, or rows of text of the same sizes. Collective.

        `allow` gives the budget, from the largest micro-batch.
        """
        on_any_rank, form, largest = partial(all_reduce_max, self.attachment.trainer.args.device), 0, 0
        if drawn is not None:
            form = hash(tuple([0] * len(drawn.padded_sizes) or drawn.sizes)) >> 2 | 1
            largest = self._largest(drawn)
        most, least, largest = on_any_rank([form, -form, largest])
        return Limits(-on_any_rank([-allow(largest)])[0], largest) if form and most == -least else None

    def _largest(self, drawn: Samples) -> int:
        return replace(self.layout, padded_sizes=drawn.padded_sizes).drawn(drawn.lengths, drawn.sizes).largest

    def plan(
        self, pool: Samples, limits: Limits | None = None, rank: int = 0, padded_size: int | None = None
    ) -> StepPlan:
        """Collective with `limits`, which give every rank equally many passes, as FSDP and ZeRO need."""
        on_any_rank = partial(all_reduce_max, self.attachment.trainer.args.device)
        return plan_step([self._outline(pool, padded_size)], self.layout, limits, rank, on_any_rank)[0]

    def _outline(self, pool: Samples, padded_size: int | None = None) -> Pool:
        trie = pool.trie if self.layout.shares and not (pool.media and pool.media.both_ways) else None
        return Pool(
            pool.lengths,
            pool.sizes,
            trie,
            self.objective.ends(pool),
            pool.patches,
            padded_size,
            pool.ranks,
            pool.padded_sizes,
        )

    def fitted(self, pool: Samples, limits: Limits | None, rank: int) -> Step:
        """This rank's passes, with a smaller budget while one that can be split would not fit. Collective as `plan`."""
        attachment = self.attachment
        while True:
            own, planned = self.plan(pool, limits, rank)
            samples = pool.rank_samples(own) if pool.ranks > 1 else pool
            found = Step(samples, planned, self.build(samples, planned))
            if limits is None:
                return found
            several = [step_pass for step_pass in found.passes if step_pass.samples > 1 and attachment.memory.acts]
            sizes = [
                step_pass.size
                for step_pass in several
                if not attachment.memory.fits(step_pass, attachment.budgeting.granted)
            ]
            (too_large,) = all_reduce_max(attachment.trainer.args.device, [max(sizes, default=0)])
            if not too_large or limits.budget == 1:
                return found
            limits = limits._replace(budget=max(int(_SHRINKAGE * min(too_large, limits.budget)), 1))

    def one_by_one(self, samples: Samples) -> Step:
        """The passes that take the least memory. No other rank has a part in planning them."""
        (plan,) = plan_step([self._outline(samples)], self.layout, Limits(1, self._largest(samples)))
        return Step(samples, plan.passes, self.build(samples, plan.passes))

    def build(self, samples: Samples, planned: Sequence[PassPlan], weighed: bool = True) -> list[Pass]:
        """A pass that holds exactly one micro-batch need not be `weighed`."""
        objective, multiple = self.objective, self.layout.rounding.kernel_multiple
        model_can = objective.summed and bool((samples.denominators == samples.count).all())
        targets = objective.skips or (objective.weighs_labels and weighed and not model_can)
        passes = [
            build_pass(samples, pass_plan, self.attachment.pad_id, multiple if targets else None)
            for pass_plan in planned
        ]
        if weighed:
            passes = [replace(built, scale=objective.scale(built)) for built in passes]
        passes = [self.attachment.memory.with_load(built, self.setup) for built in passes]
        group = self.group if samples.pooled else None
        return [group.shard(step_pass, objective.rows == 1, multiple) for step_pass in passes] if group else passes

    def in_place(self, batch: Any, count: Any, insist: bool = False) -> AnyPass:
        """One micro-batch as one pass. Unless told to `insist`, it stays the host's where nothing would be gained."""
        isolates, objective = self.strategy.isolates, self.objective
        samples = self.read(
            [{name: batch[name] for name in PACK_FIELDS if name in batch} if isolates else batch], count
        )
        if samples is None and isolates:
            raise ConfigError(
                "something after the collator has changed a pack. Fix that, or remove `smartpad.packing`."
            )
        if samples is None:
            return as_the_host(self.attachment, batch)
        if self.packs and not self.layout.flatten:
            (built,) = self.build(
                samples,
                [PassPlan([*range(len(samples.lengths))], batch["input_ids"].shape[1], None)],
                weighed=False,
            )
            return replace(built, inputs=dict(batch), boundary_tokens=samples.boundary_tokens)
        padded_size = sum(samples.padded_sizes) or len(samples.tokens["input_ids"])
        planned = self.plan(samples, padded_size=padded_size).passes
        if not insist and (not self.layout.flatten or self.gains_nothing(samples, planned)):
            if not objective.skips:
                return as_the_host(self.attachment, batch)
            planned = (
                replace(self, layout=replace(self.layout, flatten=False)).plan(samples, padded_size=padded_size).passes
            )
        (built,) = self.build(samples, planned, weighed=False)
        inputs = {**batch, **built.inputs} if isolates or objective.sided else built.inputs
        return replace(built, inputs=inputs, boundary_tokens=samples.boundary_tokens)

    def gains_nothing(self, samples: Samples, planned: Sequence[PassPlan]) -> bool:
        """Whether these passes would compute just what the micro-batches do."""
        unpadded = samples.lengths.sum() == len(samples.tokens["input_ids"])
        unpadded = unpadded and not (self.layout.fixed_sizes or samples.padded_sizes)
        as_drawn = [len(pass_plan.samples) for pass_plan in planned] == samples.sizes
        whole = not any(pass_plan.shared or pass_plan.ends is not None for pass_plan in planned)
        free = self.strategy.settings.batching == "auto" and not self.attachment.memory.acts  # Which plans passes.
        return bool(free and unpadded and as_drawn and whole)


Builder = PassBuilder | HostBatches
