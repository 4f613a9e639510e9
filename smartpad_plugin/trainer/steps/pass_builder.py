"""Turns a trainer's micro-batches into passes, once the probe has shown how that can be done on its model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from ...models.output import SKIPPING_ROUTES, WEIGHING_ROUTES
from ...models.runner import Runner
from ...models.token_loss import weighted
from ...seams import swapped
from ...step.exchange import all_reduce_max
from ...step.layout import HostBatchStats, PassPlan, StepLayout
from ...step.passes import Pass, build_pass
from ...step.samples import Samples, Unsuitable
from ...step.shards import SequenceGroup
from ...step.sides import by_side
from ...step.trie import Trie
from ..attachment import Attachment


@dataclass(frozen=True)
class PassBuilder:
    attachment: Attachment
    layout: StepLayout
    runner: Runner
    read: Callable[[Sequence[Any]], Samples]
    summed: bool
    """Whether the trainer's count of labels is the loss's denominator, where it has one."""
    pairs: bool = False
    packed: bool = False
    reads: Literal["row", "answer", "end"] = "row"
    """What the trainer gets of each row of a pair."""
    shares: bool | Literal["auto"] = False
    sided: bool = False
    """Whether the trainer takes the chosen and the rejected rows in fields of their own."""
    group: SequenceGroup | None = None

    @property
    def weighs_labels(self) -> bool:
        return self.runner.route in WEIGHING_ROUTES

    @property
    def skips_unlabelled(self) -> bool:
        return self.runner.route in SKIPPING_ROUTES

    def trie_of(self, samples: Samples) -> Trie | None:
        if not self.shares or (samples.media and samples.media.both_ways):
            return None
        return samples.trie.worthwhile(int(samples.lengths.sum()), self.shares is True)

    def layout_of(self, samples: Samples) -> StepLayout:
        ends = None
        if self.reads != "row":  # A model that is given labels needs one of them, and the token before it.
            ends = samples.answers if self.reads == "answer" else samples.lengths.clip(max=2)
        full_logits = not self.skips_unlabelled or self.runner.route == "labelled"  # Which makes no chunks.
        return replace(
            self.layout, trie=self.trie_of(samples), ends=ends, full_logits=full_logits, patches=samples.patches
        )

    def take(self, batches: Sequence[Any], counts: Sequence[Any]) -> Samples | None:
        """`counts` holds the trainer's count of labels for each micro-batch, or None."""
        try:
            samples = self.read(batches)
        except Unsuitable as reason:
            self.attachment.run.log.info(f"some batches keep the host's layout: {reason}")
            return None
        if self.pairs:
            return samples
        return samples.over_labels([int(count) if self.summed and count is not None else None for count in counts])

    def pool(self, samples: Samples | None) -> Samples | None:
        """The samples of this rank's Ulysses group, or None if they run unsharded. Collective."""
        pooled = self.group.pool(samples, self.weighs_labels) if self.group else None
        if self.group and pooled is None:
            self.attachment.run.log.warning(
                "some steps are not sharded, because they hold images, or micro-batches that differ in size or weight."
            )
        return pooled

    def merge(
        self, drawn: Samples | None, samples: Samples | None, allow: Callable[[int, int], int]
    ) -> list[PassPlan] | None:
        """Few passes for `samples`, which this rank has in exchange for `drawn`. Collective.

        `allow` gives the budget, from the largest micro-batch and the longest sample. Every rank gets equally many
        passes, as FSDP and ZeRO need. All get None unless their micro-batches are text of the same sizes.
        """
        on_any_rank = partial(all_reduce_max, self.attachment.trainer.args.device)
        form, own, longest = 0, HostBatchStats(0, 0), 0
        if drawn is not None:
            form, longest = hash(tuple(drawn.sizes)) >> 2 | 1, int(drawn.lengths.max())
            own = self.layout.drawn(drawn.lengths, drawn.sizes)
        most, least, largest, longest = on_any_rank([form, -form, own.largest, longest])
        if samples is None or most != -least:
            return None
        budget = -on_any_rank([-allow(largest, longest)])[0]
        own = replace(own, largest=largest)
        return self.layout_of(samples).merged(samples.lengths, samples.sizes, budget, own, on_any_rank)

    def build(self, samples: Samples, shapes: Sequence[PassPlan], count: Any, weighed: bool = True) -> list[Pass]:
        """`count` is the trainer's count of labels, by which the model's own loss would divide.

        A pass that holds exactly one micro-batch need not be `weighed`.
        """
        model_can = self.summed and count is not None and bool((samples.denominators == int(count)).all())
        return [self._build(samples, shape, weighs=weighed and not model_can) for shape in shapes]

    def in_place(self, batch: Any, count: Any, insist: bool = False) -> Pass | None:
        """One micro-batch as one pass, or None if it is to run as it is. `insist` makes one that gains nothing too."""
        if (samples := self.take([batch], [count])) is None:
            return None
        flatten = self.packed or (self.layout.flatten and (insist or not self.nothing_to_flatten(samples)))
        if not (flatten or self.skips_unlabelled or insist):
            return None
        layout = replace(self.layout_of(samples), flatten=flatten)
        built = self._build(samples, layout.one_pass(samples.lengths, len(samples.tokens["input_ids"])), weighs=False)
        return replace(built, inputs={**batch, **built.inputs}) if self.packed or self.sided else built

    def scale(self, each: Pass) -> float:
        """What the trainer's loss is multiplied by, for a pass that need not hold exactly one micro-batch."""
        return each.share * (each.weight if self.pairs else 1.0)

    def nothing_to_flatten(self, samples: Samples) -> bool:
        unpadded = samples.lengths.sum() == len(samples.tokens["input_ids"])
        gains = not unpadded or self.layout.fixed_sizes or self.reads != "row" or self.trie_of(samples)
        return self.attachment.run.settings.batching == "auto" and not gains

    @contextmanager
    def running(self, each: Pass) -> Iterator[dict[str, Any]]:
        """Yield the inputs for the trainer's own code. Stay inside until the backward pass is done."""
        self.attachment.running = each
        try:
            with self.runner.running(each) as inputs, self._weighing(each):
                yield by_side(inputs) if self.sided else inputs
        finally:
            self.attachment.running = None

    def _weighing(self, each: Pass) -> AbstractContextManager[None]:
        trainer, route = self.attachment.trainer, self.runner.route
        if each.targets is None or route not in ("trainer", "labelled"):
            return nullcontext()
        name = "compute_loss_func" if trainer.compute_loss_func else "label_smoother"
        return swapped(trainer, **{name: partial(weighted, getattr(trainer, name), each.targets, route == "labelled")})

    def _build(self, samples: Samples, shape: PassPlan, weighs: bool) -> Pass:
        targets = self.skips_unlabelled or (self.weighs_labels and weighs)
        multiple = self.layout.rounding.kernel_multiple
        whole = build_pass(samples, shape, self.attachment.pad_id, multiple if targets else None)
        return self.group.shard(whole, not self.pairs, multiple) if self.group and samples.pooled else whole
