"""What smartpad does to a run's steps, and why it leaves the rest undone.

The table of rules narrows a decision first, and then the probe.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from ..config.settings import Settings
from ..errors import ConfigError

Layout = Literal["flatten", "regroup", "host", "group_by_length"]
Transform = Literal["flatten", "regroup", "merge", "skip", "share", "shard"]
"""What smartpad can do to a step.

- `flatten` lays samples end to end.
- `regroup` moves a sample out of its micro-batch, into padded rows or into a flat one.
- `merge` sizes passes by a budget of tokens, whatever the number of micro-batches. It needs `regroup`.
- `skip` keeps positions without a label from the output layer. For pairs it needs `flatten`.
- `share` computes a start that samples have in common once. It needs `flatten`.
- `shard` gives each rank of a Ulysses group a stretch of every pass. It needs `flatten` and `regroup`.
"""
Change = Transform | Literal["call", "step", "pad", "isolate", "probe", "measure", "keep", "recompute"]
"""What it can do besides.

- `call` removes the padding within each call of the model, where the micro-batches stay the host's. What rules out
  `flatten` rules this out too.
- `step` stands for `flatten`, `regroup`, `merge` and `shard`, and leaves `call`.
- `pad` pads the host's batches for a soft rule.
- `isolate` keeps packed samples apart.
- `probe` runs the probe.
- `measure` follows the passes' memory, which the next two need.
- `keep` lets a checkpointed layer keep its activations where there is room.
- `recompute` checkpoints a layer where there is none.
"""

EXACT_LAYOUTS: tuple[Literal["flatten", "regroup"], ...] = ("flatten", "regroup")
GROUPING_WARNING = (
    "`batching: group_by_length` changes which samples share a step, so the loss curve will not be the host's: it "
    "rises and falls with the samples' length. `auto` keeps the curve."
)

_KEYS: dict[Transform, str] = {"merge": "tokens_per_pass", "skip": "skip_unlabelled", "share": "share_prefixes"}
_IMPLIED: dict[Change, tuple[Change, ...]] = {
    "flatten": ("flatten", "call"),
    "step": ("flatten", "regroup", "merge", "shard"),
}
_LEVELS: tuple[Change, ...] = (*EXACT_LAYOUTS, "call")
_WITHIN_CALLS = "the micro-batches stay the host's, and padding is removed within each call of the model"
_GAINS = {
    "flatten": "each step keeps its samples, laid end to end",
    "regroup": "each step keeps its samples, and similar lengths share a micro-batch",
}


@dataclass(frozen=True)
class Decision:
    settings: Settings
    declined: Mapping[Change, str] = field(default_factory=dict)
    """Why each of these would change the training."""
    left_alone: str | None = None
    """Why `batching: auto` keeps the host's layout, although one that the user forces would be exact."""
    pairs: bool = False
    degree: int = 1
    """Of the Ulysses that the user asks for, where the host has none of its own."""
    compiled: bool = False
    packed: bool = False
    """Whether the micro-batches are packs, which padded rows would only make larger."""
    isolates: bool = False
    """Whether they are smartpad's, and have to be flattened to keep their samples apart, whatever is declined."""

    def without(self, reason: str | None, *transforms: Change) -> "Decision":
        """Decline these changes, or else all transforms. Without a reason nothing happens. The first one stays."""
        given = transforms or get_args(Transform)
        named: list[Change] = [each for change in given for each in _IMPLIED.get(change, (change,))]
        found = dict.fromkeys(named, reason) if reason else {}
        return replace(self, declined={**found, **self.declined})

    def __or__(self, other: "Decision") -> "Decision":
        declined = {**other.declined, **self.declined}
        return replace(self, declined=declined, left_alone=self.left_alone or other.left_alone)

    @property
    def layout(self) -> Layout:
        if self.isolates:
            return "flatten"
        if self.unpads:
            return "host"
        if self.settings.batching != "auto":
            return self.settings.batching
        allowed = [layout for layout in EXACT_LAYOUTS if layout not in self.declined and not self._stays_host]
        return allowed[0] if allowed else "host"

    @property
    def unpads(self) -> bool:
        """Whether padding is removed within each call, since the step cannot be laid out."""
        wanted = self.settings.batching in ("auto", "flatten") and not self.isolates
        return wanted and "flatten" in self.declined and "call" not in self.declined

    @property
    def level(self) -> Literal["step", "call", "none"]:
        return "step" if self.lays_out else "call" if self.unpads else "none"

    @property
    def _stays_host(self) -> str | None:
        """A compiled model gains only from passes of a few sizes. Any other layout would have it compile again."""
        if self.left_alone or not self.compiled:
            return self.left_alone or (self.declined.get("flatten") if self.packed else None)
        unmerged = "a compiled model needs passes of a few sizes, which `tokens_per_pass: null` rules out"
        reasons = (self.declined.get(each) for each in ("flatten", "regroup", "merge"))
        return next(filter(None, reasons), unmerged if self.settings.tokens_per_pass is None else None)

    @property
    def only_isolates(self) -> str | None:
        """Why each of smartpad's packs is flattened by itself, and nothing else is done to it."""
        kept = "`batching: host` keeps the micro-batches" if self.settings.batching == "host" else None
        return kept or self.declined.get("flatten") if self.isolates else None

    @property
    def fixes_sizes(self) -> bool:
        return self.compiled and self.merges

    @property
    def lays_out(self) -> bool:
        return self.layout in EXACT_LAYOUTS

    @property
    def makes_passes(self) -> bool:
        """Packs that stay as they are can still skip the output layer."""
        return self.lays_out or (self.skips_unlabelled and not self.unpads)

    @property
    def moves_samples(self) -> bool:
        return self.lays_out and not (self.only_isolates or "regroup" in self.declined)

    @property
    def merges(self) -> bool:
        return self.settings.tokens_per_pass is not None and not self._why_not("merge")

    @property
    def skips_unlabelled(self) -> bool:
        return self.settings.skip_unlabelled is not False and not self._why_not("skip")

    @property
    def shares(self) -> bool:
        return self.settings.share_prefixes is not False and not self._why_not("share")

    @property
    def shards(self) -> bool:
        return self.degree > 1 and not self._why_not("shard")

    @property
    def measures(self) -> bool:
        return not self._why_no_memory("measure")

    @property
    def keeps_layers(self) -> bool:
        return not self._why_no_memory("keep")

    @property
    def adds_checkpoints(self) -> bool:
        return not self._why_no_memory("recompute")

    def _why_no_memory(self, change: Change) -> str | None:
        if self.settings.batching == "host":
            return "`batching: host` leaves only the alignment"
        if change != "measure" and self.settings.checkpointing == "host":
            return "`checkpointing: host` is set"
        return self.declined.get("measure") or self.declined.get(change)

    def transforms(self) -> dict[Transform, str | None]:
        """For each transform, why the run does without it, or None. `shard` is there only if it was asked for."""
        forced = self.settings.batching != "auto" and not self.unpads and f"`batching: {self.settings.batching}` is set"
        flat = None if self.layout == "flatten" else forced or self._stays_host or self.declined["flatten"]
        moving = None if self.moves_samples else self.declined.get("regroup") or flat or self.only_isolates
        found: dict[Transform, str | None] = {"flatten": flat, "regroup": moving}
        for transform, key in _KEYS.items():
            value = getattr(self.settings, key)
            off = f"`{key}: {'null' if value is None else 'false'}` is set" if value is None or value is False else None
            found[transform] = off or self._why_not(transform)
        return found | ({"shard": self._why_not("shard")} if self.degree > 1 else {})

    def warnings(self) -> list[str]:
        unheeded = self.settings.memory_limit != "auto" and self._why_no_memory("measure")
        return self._unsharded() + ([f"`memory_limit` has no effect: {unheeded}."] if unheeded else [])

    def _unsharded(self) -> list[str]:
        if self.degree == 1 or self.shards:
            return []
        return [
            f"this run does not shard sequences, so every rank computes whole ones: {self._why_not('shard')}. Change "
            "that, or remove `sequence_parallel_size` and `alst_ulysses_degree`."
        ]

    def checked(self) -> "Decision":
        """Raises if the settings insist on something that is declined."""
        for warning in self._unsharded() if self.settings.strict else ():
            raise ConfigError(f"{warning} (`smartpad.strict` makes this an error.)")
        for layout in EXACT_LAYOUTS:
            if self.settings.batching == layout and layout in self.declined and not self.unpads:
                why = self.declined["call"] if layout == "flatten" else self.declined[layout]
                raise _not_exact(f"batching: {layout}", why, "auto or host")
        if self.packed and self.settings.batching == "regroup":
            raise ConfigError("`smartpad.batching: regroup` would pad the samples of packs. Use auto, flatten or host.")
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
        sharded = f"Ulysses = {self.degree}: the ranks of a group pool their samples, and each computes part of a pass"
        return [
            *([sharded] if self.shards else []),
            f"tokens_per_pass = {self._why_merge()}",
            f"skip_unlabelled = {self._why_skip()}",
            f"share_prefixes = {self._why_share()}",
            f"checkpointing = {self._why_checkpoint()}",
            self._why_this_layout(),
        ]

    def _why_not(self, transform: Transform) -> str | None:
        """It needs passes of smartpad's making."""
        if self.settings.batching in ("host", "group_by_length"):
            return f"`batching: {self.settings.batching}` keeps the host's micro-batches"
        if self.unpads and (transform == "share" or (transform == "skip" and not self.pairs)):
            return self.declined.get(transform)
        needs_moving = transform in ("merge", "shard")
        reason = self.declined.get(transform) or (self.declined.get("regroup") if needs_moving else None)
        reason = reason or self.only_isolates
        needs_flat: dict[Transform, bool] = {"skip": self.pairs, "merge": self.compiled}
        if self.layout != "flatten" and (transform in ("share", "shard") or needs_flat.get(transform)):
            reason = reason or self.declined.get("flatten") or self._stays_host or "`batching: regroup` keeps rows"
        has_passes = self.lays_out or (self.packed and transform == "skip")
        return reason if has_passes else reason or self._stays_host or self.declined["flatten"]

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

    def _why_checkpoint(self) -> str:
        if self.keeps_layers:
            return "auto: on a GPU or under `memory_limit`, a pass recomputes only the layers that memory requires"
        if self.settings.checkpointing == "host":
            return "host, as set"
        if self.adds_checkpoints:
            return f"auto, only to fit a pass into memory: {self._why_no_memory('keep')}"
        return f"host: {self._why_no_memory('keep')}"

    def _why_this_layout(self) -> str:
        layout = self.layout
        if self.unpads:
            return f"batching = within each call: {_WITHIN_CALLS}, since {self.declined['flatten']}"
        if self.only_isolates:
            return f"batching = flatten, only to keep the samples of each pack apart: {self.only_isolates}"
        if self.settings.batching != "auto":
            gain = {**_GAINS, "group_by_length": "similar lengths share a micro-batch"}.get(layout)
            return f"batching = {layout}, as set" + (f": {gain}" if gain else "")
        if layout == "host":
            reasons = dict.fromkeys(self.declined.get(each, "") for each in _LEVELS)
            return f"batching = host: {self._stays_host or '; '.join(reasons)}"
        why_not_flat = f" (no flattening: {self.declined['flatten']})" if layout == "regroup" else ""
        return f"batching = {layout}: {_GAINS[layout]}{why_not_flat}"


def _not_exact(setting: str, reason: str, instead: str) -> ConfigError:
    return ConfigError(f"`smartpad.{setting}` cannot give the host's training here: {reason}. Use {instead}.")
