"""What smartpad does to a run's steps, and why it leaves the rest undone.

There is one Decision for a run. The config narrows it first, then the trainer and its model, then the probe.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..errors import ConfigError

Layout = Literal["flatten", "regroup", "host", "group_by_length"]
Transform = Literal["flatten", "regroup", "merge", "skip", "share"]
"""What smartpad can do to a step.

- `flatten` lays samples end to end.
- `regroup` moves a sample out of its micro-batch, into padded rows or into a flat one.
- `merge` sizes passes by a budget of tokens, whatever the number of micro-batches. It needs `regroup`.
- `skip` keeps positions without a label from the output layer. For pairs it needs `flatten`.
- `share` computes a start that samples have in common once. It needs `flatten`.
"""

EXACT_LAYOUTS: tuple[Literal["flatten", "regroup"], ...] = ("flatten", "regroup")
GROUPING_WARNING = (
    "`batching: group_by_length` changes which samples share a step, so the loss curve will not be the host's: it "
    "rises and falls with the samples' length. `auto` keeps the curve."
)
READS_LOGITS = "the trainer reads the model's outputs itself, for its loss or its metrics"

_PAIR_STAGES = ("dpo", "ipo", "orpo", "simpo", "rm")
_GAINS = {
    "flatten": "each step keeps its samples, laid end to end",
    "regroup": "each step keeps its samples, and similar lengths share a micro-batch",
}


@dataclass(frozen=True)
class Decision:
    settings: Settings
    declined: Mapping[Transform, str] = field(default_factory=dict)
    """Why each of these would change the training."""
    left_alone: str | None = None
    """Why `batching: auto` keeps the host's layout, although one that the user forces would be exact."""
    pairs: bool = False

    def without(self, reason: str | None, *transforms: Transform) -> "Decision":
        """Decline these transforms, or all if none is named. Without a reason nothing changes. The first one stays."""
        found = dict.fromkeys(transforms or get_args(Transform), reason) if reason else {}
        return replace(self, declined={**found, **self.declined})

    def __or__(self, other: "Decision") -> "Decision":
        declined = {**other.declined, **self.declined}
        return replace(self, declined=declined, left_alone=self.left_alone or other.left_alone)

    @property
    def layout(self) -> Layout:
        if self.settings.batching != "auto":
            return self.settings.batching
        allowed = [layout for layout in EXACT_LAYOUTS if layout not in self.declined and not self.left_alone]
        return allowed[0] if allowed else "host"

    @property
    def lays_out(self) -> bool:
        return self.layout in EXACT_LAYOUTS

    @property
    def moves_samples(self) -> bool:
        return self.lays_out and "regroup" not in self.declined

    @property
    def merges(self) -> bool:
        return self.settings.tokens_per_pass is not None and not self._why_not("merge")

    @property
    def skips_unlabelled(self) -> bool:
        return self.settings.skip_unlabelled is not False and not self._why_not("skip")

    @property
    def shares(self) -> bool:
        return self.settings.share_prefixes is not False and not self._why_not("share")

    def checked(self) -> "Decision":
        """Raises if the settings insist on something that is declined."""
        for layout in EXACT_LAYOUTS:
            if self.settings.batching == layout and layout in self.declined:
                raise _not_exact(f"batching: {layout}", self.declined[layout], "auto or host")
        if self.settings.batching == "host":  # It turns the others off.
            return self
        if isinstance(budget := self.settings.tokens_per_pass, int) and (reason := self._why_not("merge")):
            raise _not_exact(f"tokens_per_pass: {budget}", reason, "auto or null")
        if self.settings.skip_unlabelled is True and (reason := self._why_not("skip")):
            raise _not_exact("skip_unlabelled: true", reason, "auto or false")
        if self.settings.share_prefixes is True and (reason := self._why_not("share")):
            raise _not_exact("share_prefixes: true", reason, "auto or false")
        return self

    def explain(self) -> list[str]:
        return [
            f"tokens_per_pass = {self._why_merge()}",
            f"skip_unlabelled = {self._why_skip()}",
            f"share_prefixes = {self._why_share()}",
            self._why_this_layout(),
        ]

    def _why_not(self, transform: Transform) -> str | None:
        """It needs passes of smartpad's making."""
        if self.settings.batching in ("host", "group_by_length"):
            return f"`batching: {self.settings.batching}` keeps the host's micro-batches"
        reason = self.declined.get(transform) or (self.declined.get("regroup") if transform == "merge" else None)
        if self.layout != "flatten" and (transform == "share" or (transform == "skip" and self.pairs)):
            reason = reason or self.declined.get("flatten") or self.left_alone or "`batching: regroup` keeps rows"
        return (
            reason if self.lays_out or self.settings.packing else reason or self.left_alone or self.declined["flatten"]
        )

    def _why_merge(self) -> str:
        budget = self.settings.tokens_per_pass
        if not self.merges:
            return "null, as set" if budget is None else f"null: {self._why_not('merge')}"
        if budget == "auto":
            return "auto: a step runs in as few passes as memory is known to allow"
        return f"{budget}, as set: a step runs in as few passes of that size as hold it"

    def _why_skip(self) -> str:
        if self.skips_unlabelled:
            return "true: the output layer reads only the positions that have a label"
        return "false, as set" if self.settings.skip_unlabelled is False else f"false: {self._why_not('skip')}"

    def _why_share(self) -> str:
        setting = self.settings.share_prefixes
        if not self.shares:
            return "false, as set" if setting is False else f"false: {self._why_not('share')}"
        if setting == "auto":
            return "auto: where samples of a step have a long start in common, it is computed once"
        return "true, as set: any start that samples of a pass have in common is computed once"

    def _why_this_layout(self) -> str:
        layout = self.layout
        if self.settings.batching != "auto":
            gain = {**_GAINS, "group_by_length": "similar lengths share a micro-batch"}.get(layout)
            return f"batching = {layout}, as set" + (f": {gain}" if gain else "")
        if layout == "host":
            reasons = dict.fromkeys(self.declined.get(each, "") for each in EXACT_LAYOUTS)
            return f"batching = host: {self.left_alone or '; '.join(reasons)}"
        why_not_flat = f" (no flattening: {self.declined['flatten']})" if layout == "regroup" else ""
        return f"batching = {layout}: {_GAINS[layout]}{why_not_flat}"


def decide_on_config(facts: RunFacts, settings: Settings) -> Decision:
    if settings.batching == "group_by_length":
        _check_grouping(facts, settings)
    decision = Decision(settings, pairs=facts.stage in _PAIR_STAGES)
    if facts.stage == "orpo" or (facts.stage == "rm" and not facts.scores_by_position):
        decision = decision.without(READS_LOGITS, "skip")
    if settings.packing:
        shared_rows = settings.packing_strategy == "wrapped" or facts.packs_attend
        reason = "`smartpad.packing` lays out the batches"
        return decision.without(reason) if shared_rows else decision.without(reason, *EXACT_LAYOUTS)
    if keeps := _keeps_host_layout(facts, settings):
        return Decision(settings).without(keeps)
    compiled = "a compiled model would recompile for new shapes" if facts.compiled else None
    few_shapes = "`length_buckets` asks for few shapes" if settings.length_buckets else None
    recurrent = facts.model.recurrent and f"{facts.model.recurrent} layers do not restart at a sample's boundary"
    decision = replace(decision, left_alone=f"{facts.own_order} orders the samples" if facts.own_order else compiled)
    decision = decision.without(few_shapes or recurrent, "flatten").without(
        compiled or few_shapes, "merge", "skip", "share"
    )
    return _under_tiling(decision, facts).without(
        facts.fixed_buffers and f"{facts.fixed_buffers} sizes its buffers for a micro-batch", "merge"
    )


def _under_tiling(decision: Decision, facts: RunFacts) -> Decision:
    if (tiling := facts.tiling) is None:
        return decision
    if facts.tiles() > 1:
        decision = decision.without(f"{tiling.key} may give a pass of several rows a wrong gradient", "regroup")
    budget = decision.settings.tokens_per_pass
    samples = facts.micro_batch * (2 if facts.stage in _PAIR_STAGES else 1)
    longer = facts.tiles(samples, budget if isinstance(budget, int) else 0) > facts.tiles()
    reason = f"{tiling.key} would cut a long flat row into more tiles than are aligned for FP8"
    return decision.without(reason if facts.fp8 and longer else None, "flatten")


def _keeps_host_layout(facts: RunFacts, settings: Settings) -> str | None:
    if facts.host_layout:
        return f"{facts.host_layout} lays out the batches"
    if facts.sharding.shards > 1:
        return "other layouts are not shown to be exact under sequence parallelism"
    if facts.stage == "kto":
        return "KTO estimates its KL term within each micro-batch"
    if facts.batch_effect:
        return f"{facts.batch_effect} makes the loss depend on the layout"
    return "`padding_side: left` asks for padded rows" if settings.padding_side == "left" else None


def _check_grouping(facts: RunFacts, settings: Settings) -> None:
    if other := "`smartpad.packing`" if settings.packing else facts.host_layout or facts.own_order:
        raise ConfigError(f"`smartpad.batching: group_by_length` cannot work with {other}. Turn one of the two off.")


def _not_exact(setting: str, reason: str, instead: str) -> ConfigError:
    return ConfigError(f"`smartpad.{setting}` cannot give the host's training here: {reason}. Use {instead}.")
