"""Which of smartpad's features a run uses, and why it does without the others.

The rules narrow a strategy first, and then the probe.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, get_args

from ..config.settings import Settings
from ..errors import ConfigError

Layout = Literal["flatten", "regroup", "host", "group_by_length"]
Feature = Literal[
    "flatten",  # Lay a step's samples end to end.
    "call",  # Keep the host's micro-batches, and remove their padding within each call of the model.
    "lay_out",  # Make passes of a step's samples, flat or in padded rows.
    "regroup",  # Move a sample out of its micro-batch.
    "merge",  # Size passes by a budget of tokens, whatever the number of micro-batches.
    "skip",  # Keep positions without a label from the output layer.
    "share",  # Compute a start that samples have in common once.
    "shard",  # Give each rank of a Ulysses group a stretch of every pass.
    "weigh",  # Give each label a weight of its own, which the model's loss cannot.
    "varlen",  # Attend in one call of PyTorch's variable-length kernel.
    "state_kernels",  # Give the kernels of recurrent layers a flat row with its boundaries.
    "left_rows",  # Within a call, flatten rows that are padded on the left too.
    "pad",  # Pad the host's batches for a soft rule.
    "isolate",  # Keep the samples of smartpad's packs apart.
    "probe",  # Try all this on the model.
    "measure",  # Follow the passes' memory.
    "keep",  # Let a checkpointed layer keep its activations where there is room.
    "recompute",  # Checkpoint a layer where there is none.
    "tile",  # Run a checkpointed layer's MLP in tiles, where a sample does not fit otherwise.
    "offload",  # Then move the layers' inputs to host RAM.
    "grow",  # Make a pass larger than the host's where there is room.
    "fuse",  # Compute LoRA and RMSNorm with less memory traffic.
    "stop_early",  # Let a reentrant checkpoint stop before a product that the backward pass does not need.
]

FLATTENING: tuple[Feature, ...] = ("flatten", "call")
OWN_PASSES: tuple[Feature, ...] = ("flatten", "regroup", "merge", "shard")
"""Without these the micro-batches stay the host's, and may still lose their padding within each call."""
BATCHING: tuple[Feature, ...] = (*OWN_PASSES, "call", "skip", "share")
"""Without these the model gets the host's batches."""
CHECKPOINTING: tuple[Feature, ...] = ("keep", "recompute", "tile", "offload")
"""Without these the layers save what the host has them save."""

EXACT_LAYOUTS: tuple[Literal["flatten", "regroup"], ...] = ("flatten", "regroup")

_REPORTED: tuple[Feature, ...] = ("flatten", "regroup", "merge", "skip", "share")
_KEYS: dict[Feature, str] = {"merge": "tokens_per_pass", "skip": "skip_unlabelled", "share": "share_prefixes"}


@dataclass(frozen=True)
class Strategy:
    settings: Settings
    ruled_out: Mapping[Feature, str] = field(default_factory=dict)
    """Why each of these would change the training, by a rule or by the probe."""
    pairs: bool = False
    degree: int = 1
    """Of the Ulysses that the user asks for, where the host has none of its own."""
    compiled: bool = False
    packed: bool = False
    """Whether the micro-batches are packs, which padded rows would only make larger."""
    isolates: bool = False
    """Whether they are smartpad's, and have to be flattened to keep their samples apart, whatever is ruled out."""
    sums_labels: bool = False
    """Whether the probe has found a next-token loss to be divided by the trainer's count of labels."""

    def uses(self, feature: Feature) -> bool:
        return self.why_not(feature) is None

    def why_not(self, feature: Feature) -> str | None:
        """It is off by a setting, is ruled out, or needs a feature that is off."""
        if feature in self._layout_reasons:
            return self._layout_reasons[feature]
        own = self._why_set_off(feature) or self.ruled_out.get(feature)
        return own or next(filter(None, map(self.why_not, self._needs.get(feature, ()))), None)

    def without(self, reason: str | None, *features: Feature) -> "Strategy":
        """Rule these out, if there is a reason. A feature keeps its first one."""
        return replace(self, ruled_out={**dict.fromkeys(features, reason), **self.ruled_out}) if reason else self

    def allowing(self, feature: Feature) -> "Strategy":
        return replace(self, ruled_out={name: why for name, why in self.ruled_out.items() if name != feature})

    def __or__(self, other: "Strategy") -> "Strategy":
        return replace(self, ruled_out={**other.ruled_out, **self.ruled_out})

    @property
    def features(self) -> frozenset[Feature]:
        """Those that it uses."""
        return frozenset(filter(self.uses, get_args(Feature)))

    @cached_property
    def _needs(self) -> dict[Feature, tuple[Feature, ...]]:
        """What each feature builds on."""
        within_calls = self.uses("call")
        # The output layer can skip within a call, and in a pack of the host's that stays as it is.
        skips_in_place = within_calls or (self.packed and not self.isolates)
        return {
            "regroup": ("lay_out",),
            "merge": ("regroup", "flatten") if self.compiled else ("regroup",),
            "skip": ("flatten", "lay_out") if self.pairs else () if skips_in_place else ("lay_out",),
            "share": () if within_calls else ("flatten", "lay_out"),
            "shard": ("regroup", "flatten"),
            **dict.fromkeys((*CHECKPOINTING, "grow"), ("measure",)),
            "fuse": ("probe",),
            "stop_early": ("fuse", "keep"),
        }

    @cached_property
    def layout(self) -> Layout:
        if self.isolates:
            return "flatten"
        if self._falls_back_to_calls:
            return "host"
        if self.settings.layout != "auto":
            return self.settings.layout
        if self._why_auto_stays:
            return "host"
        return next((layout for layout in EXACT_LAYOUTS if layout not in self.ruled_out), "host")

    @property
    def level(self) -> Literal["step", "call", "none"]:
        return "step" if self.lays_out else "call" if self.uses("call") else "none"

    @property
    def lays_out(self) -> bool:
        """Also if that is only to keep the samples of a pack apart."""
        return self.layout in EXACT_LAYOUTS

    @property
    def only_isolates(self) -> bool:
        """Whether each of smartpad's packs is flattened by itself, and nothing else is done to it."""
        return self.isolates and not self.uses("lay_out")

    @property
    def makes_passes(self) -> bool:
        """Packs that stay as they are can still skip the output layer."""
        return self.lays_out or (self.uses("skip") and not self.uses("call"))

    @property
    def fixes_sizes(self) -> bool:
        return self.compiled and self.uses("merge")

    @property
    def _falls_back_to_calls(self) -> bool:
        wanted = self.settings.layout in ("auto", "flatten") and not self.isolates
        return wanted and "flatten" in self.ruled_out and "call" not in self.ruled_out

    @property
    def _why_auto_stays(self) -> str | None:
        """Why `batching: auto` keeps the host's layout, although one that the user forces may be exact."""
        if not self.compiled:
            return self.ruled_out.get("flatten") if self.packed else None
        # A compiled model gains only from passes of a few sizes. Any other layout would have it compile again.
        for feature in ("flatten", "regroup", "merge"):
            if feature in self.ruled_out:
                return self.ruled_out[feature]
        if self.settings.tokens_per_pass is None:
            return "a compiled model needs passes of a few sizes, which `tokens_per_pass: null` rules out"
        return None

    @cached_property
    def _layout_reasons(self) -> dict[Feature, str | None]:
        """Of the features that follow from the layout."""
        batching, within_calls = self.settings.layout, self._falls_back_to_calls
        if self.isolates:
            kept = "`batching: host` keeps the micro-batches" if batching == "host" else self.ruled_out.get("flatten")
            return {"flatten": None, "lay_out": kept, "call": "the packs are flattened"}
        if self.layout == "flatten":
            return {"flatten": None, "lay_out": None, "call": "the step is flattened"}
        if batching == "auto" or within_calls:
            reason = self._why_auto_stays or self.ruled_out["flatten"]
        else:
            reason = f"`batching: {batching}` is set"
        return {
            "flatten": reason,
            "lay_out": None if self.lays_out else reason,
            "call": None if within_calls else self.ruled_out.get("call", reason),
        }

    def _why_set_off(self, feature: Feature) -> str | None:
        settings = self.settings
        if feature in _KEYS and getattr(settings, _KEYS[feature]) in (None, False):
            return f"`{_KEYS[feature]}: {'null' if feature == 'merge' else 'false'}` is set"
        if feature in (*_KEYS, "shard") and settings.batching in ("host", "group_by_length"):
            return f"`batching: {settings.batching}` keeps the host's micro-batches"
        if feature == "shard" and self.degree == 1:
            return "`sequence_parallel_size` is not set"
        if feature == "fuse" and not settings.fused_ops:
            return "`fused_ops: false` is set"
        if feature in ("measure", "fuse", *CHECKPOINTING) and settings.batching == "host":
            return "`batching: host` leaves only the alignment"
        if feature in CHECKPOINTING and settings.checkpointing == "host":
            return "`checkpointing: host` is set"
        return None

    def declined(self) -> dict[Feature, str | None]:
        """What the report tells of: for each, why the run does without it. `shard` only if it was asked for."""
        features: tuple[Feature, ...] = (*_REPORTED, "shard") if self.degree > 1 else _REPORTED
        return {feature: self.why_not(feature) for feature in features}

    def warnings(self) -> list[str]:
        found = [self._unsharded] if self._unsharded else []
        if self.settings.memory_limit != "auto" and (reason := self.why_not("measure")):
            found.append(f"`memory_limit` has no effect: {reason}.")
        if self.settings.batching == "group_by_prefix" and (reason := self.why_not("share")):
            found.append(f"`batching: group_by_prefix` gains nothing: {reason}. Use auto.")
        return found

    @property
    def _unsharded(self) -> str | None:
        if self.degree == 1 or self.uses("shard"):
            return None
        return (
            f"this run does not shard sequences, so every rank computes whole ones: {self.why_not('shard')}. Change "
            "that, or remove `sequence_parallel_size` and `alst_ulysses_degree`."
        )

    def checked(self) -> "Strategy":
        """Raises if the settings insist on something that is ruled out."""
        settings, batching = self.settings, self.settings.batching
        if settings.strict and self._unsharded:
            raise ConfigError(f"{self._unsharded} (`smartpad.strict` makes this an error.)")
        if batching == "flatten" and "flatten" in self.ruled_out and not self.uses("call"):
            raise _not_exact("batching: flatten", self.ruled_out.get("call", self.ruled_out["flatten"]), "auto or host")
        if batching == "regroup" and "regroup" in self.ruled_out:
            raise _not_exact("batching: regroup", self.ruled_out["regroup"], "auto or host")
        if batching == "regroup" and self.packed:
            raise ConfigError("`smartpad.batching: regroup` would pad the samples of packs. Use auto, flatten or host.")
        if batching == "host":  # It turns the others off.
            return self
        for feature, key in _KEYS.items():
            value = getattr(settings, key)
            if value not in ("auto", None, False) and (reason := self.why_not(feature)):
                instead = "auto or null" if feature == "merge" else "auto or false"
                raise _not_exact(f"{key}: {str(value).lower()}", reason, instead)
        return self


def _not_exact(setting: str, reason: str, instead: str) -> ConfigError:
    return ConfigError(f"`smartpad.{setting}` cannot give the host's training here: {reason}. Use {instead}.")
