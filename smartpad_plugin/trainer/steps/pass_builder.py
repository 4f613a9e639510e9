"""Turns a trainer's micro-batches into passes, once the probe has shown how that can be done on its model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ...data.packing.collator import PACK_FIELDS
from ...device.ranks import all_reduce_max
from ...errors import ConfigError
from ...models.loads import PassLoads
from ...models.loss.objective import Objective, Reader
from ...models.runner import ModelSetup
from ...passes.build import AnyPass, HostPass, Pass, build_pass
from ...passes.shards import SequenceGroup
from ...planning.strategy import Strategy
from ...samples.fetch import fetch
from ...samples.packs import PackReader, with_dense_mask_read
from ...samples.samples import Samples, Unsuitable
from ...step.layout import PassPlan, StepLayout
from ...step.plan import Limits, Pool, Share, plan_step, share_out
from ..attachment import Attachment
from .alignment import as_the_host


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

    def largest_micro_batch(self, drawn: Samples | None) -> int | None:
        """Of any rank. None unless all have equally many packs, or rows of text of the same sizes. Collective."""
        form, largest = 0, 0
        if drawn is not None:
            form = hash(tuple([0] * len(drawn.padded_sizes) or drawn.sizes)) >> 2 | 1
            largest = self._largest(drawn)
        most, least, largest = self._on_any_rank([form, -form, largest])
        return largest if form and most == -least else None

    def _on_any_rank(self, values: Sequence[int]) -> Sequence[int]:
        return all_reduce_max(self.attachment.trainer.args.device, values)

    def _largest(self, drawn: Samples) -> int:
        return replace(self.layout, padded_sizes=drawn.padded_sizes).drawn(drawn.lengths, drawn.sizes).largest

    def as_one_pass(self, samples: Samples, padded_size: int) -> list[PassPlan]:
        """`padded_size` has the positions of the micro-batch that they came in."""
        return plan_step([self._outline(samples, padded_size)], self.layout)[0].passes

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

    def fitted(self, pool: Samples, largest: int | None, rank: int = 0, training: bool = True) -> Step:
        """This rank's passes. Without the `largest` micro-batch, there is one for each micro-batch.

        Otherwise it is collective, and every rank gets equally many passes, as FSDP and ZeRO need.
        """
        (share,) = share_out(self._outline(pool), self.layout, largest is not None, rank)
        samples = pool.rank_samples(share.samples) if pool.ranks > 1 else pool
        limits = None if largest is None else Limits(self._budget(share, samples, largest, training), largest)
        planned = share.cut(limits, self._on_any_rank)
        return Step(samples, planned, self.build(samples, planned))

    def must_split(self, samples: Samples | None) -> bool:
        """Whether an evaluation batch is too large for one pass on any rank. Collective."""
        if (largest := self.largest_micro_batch(samples)) is None or samples is None:
            return False
        (share,) = share_out(self._outline(samples), self.layout, True, 0)
        return self._budget(share, samples, largest, training=False) < largest

    def _budget(self, share: Share, samples: Samples, largest: int, training: bool) -> int:
        """Each rank searches by itself, and all take the least budget. Collective."""
        own = self.attachment.memory.budget(training, largest, share.cuts(largest, self._loads(samples)))
        return -self._on_any_rank([-own])[0]

    def _loads(self, samples: Samples, weighed: bool = True) -> PassLoads:
        degree = self.group.degree if self.group and samples.pooled else 1
        has_targets = self._needs_targets(samples, weighed)
        return PassLoads(samples, self.setup, has_targets, self.attachment.memory.in_one_kernel, degree)

    def _needs_targets(self, samples: Samples, weighed: bool) -> bool:
        objective = self.objective
        model_can = objective.summed and bool((samples.denominators == samples.count).all())
        return objective.skips or (objective.weighs_labels and weighed and not model_can)

    def one_by_one(self, samples: Samples) -> Step:
        """The passes that take the least memory. No other rank has a part in planning them."""
        (plan,) = plan_step([self._outline(samples)], self.layout, Limits(1, self._largest(samples)))
        return Step(samples, plan.passes, self.build(samples, plan.passes))

    def build(self, samples: Samples, planned: Sequence[PassPlan], weighed: bool = True) -> list[Pass]:
        """A pass that holds exactly one micro-batch need not be `weighed`."""
        objective, multiple = self.objective, self.layout.rounding.kernel_multiple
        targets = self._needs_targets(samples, weighed)
        passes = [
            build_pass(samples, pass_plan, self.attachment.pad_id, multiple if targets else None)
            for pass_plan in planned
        ]
        if weighed:
            passes = [replace(built, scale=objective.scale(built)) for built in passes]
        if self.attachment.memory.acts:
            loads = map(self._loads(samples, weighed), planned)
            passes = [replace(built, load=load) for built, load in zip(passes, loads, strict=True)]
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
        planned = self.as_one_pass(samples, padded_size)
        if not insist and (not self.layout.flatten or self.gains_nothing(samples, planned)):
            if not objective.skips:
                return as_the_host(self.attachment, batch)
            planned = replace(self, layout=replace(self.layout, flatten=False)).as_one_pass(samples, padded_size)
        (built,) = self.build(samples, planned, weighed=False)
        inputs = {**batch, **built.inputs} if isolates or objective.sided else built.inputs
        return replace(built, inputs=inputs, boundary_tokens=samples.boundary_tokens)

    def gains_nothing(self, samples: Samples, planned: Sequence[PassPlan]) -> bool:
        """Whether these passes would compute just what the micro-batches do."""
        unpadded = samples.lengths.sum() == len(samples.tokens["input_ids"])
        unpadded = unpadded and not (self.layout.fixed_sizes or samples.padded_sizes)
        as_drawn = [len(pass_plan.samples) for pass_plan in planned] == samples.sizes
        whole = not any(pass_plan.shared or pass_plan.ends is not None for pass_plan in planned)
        free = self.strategy.settings.layout == "auto" and not self.attachment.memory.acts  # Which plans passes.
        return bool(free and unpadded and as_drawn and whole)


Builder = PassBuilder | HostBatches
