"""Whether smartpad can pack a run, and what the user should know about how it is packed."""

from dataclasses import dataclass

from ..config.facts import HostLayout, RunFacts
from ..config.settings import Settings
from ..errors import ConfigError
from .rounding import Rounding


@dataclass(frozen=True)
class Packing:
    capacity: int
    strategy: str
    isolated: bool
    """Whether the samples of a pack are kept from attending to each other."""
    training: bool
    evaluation: bool


def choose_packing(facts: RunFacts, settings: Settings, rounding: Rounding) -> Packing | None:
    if not (settings.packing or settings.packs_evaluation):
        return None
    key = "`smartpad.packing`" if settings.packing else "`smartpad.eval_packing`"
    if problem := _problem(facts, settings):
        raise ConfigError(f"{key} cannot be used: {problem}.")
    limit = min(filter(None, (facts.max_length, rounding.learned_positions)))
    capacity, isolated = rounding.length(limit), keeps_samples_apart(facts, settings)
    return Packing(capacity, settings.packing_strategy, isolated, settings.packing, settings.packs_evaluation)


def _problem(facts: RunFacts, settings: Settings) -> str | None:
    if facts.stage not in ("sft", "pt"):
        return f"the {facts.stage} stage has no next-token loss to pack. Remove it"
    if facts.max_length is None:
        return "it needs a capacity. Pass `max_length` to attach"
    if facts.sharding.in_effect:
        return "sequence parallelism would lose the samples' boundaries. Use the host's own packing"
    if facts.compiled:
        return "a compiled model would recompile for each pack's boundaries. Use the host's own packing"
    if facts.own_order and settings.packing:
        return f"{facts.own_order} orders the samples. Remove one of the two"
    if facts.host_layout and not settings.packing:
        return f"{facts.host_layout} lays out the batches. Set `smartpad.packing` too, or remove it"
    packed_by_trl = facts.host == "trainer" and facts.host_layout == HostLayout.PACKING
    if packed_by_trl or facts.host_layout == HostLayout.BALANCE_LABELS:
        return f"{facts.host_layout} lays out the batches. Remove one of the two"
    return None


def packing_warnings(packing: Packing | None, facts: RunFacts) -> list[str]:
    if packing is None or not packing.training or facts.stage != "pt" or packing.strategy != "bfd":
        return []
    return [
        f"`packing_strategy: bfd` never splits a document, so the host cuts each at {facts.max_length} tokens and the "
        "rest is not trained on. The host's own packing would keep it. Set `bfd_split` to keep every token."
    ]


def attend_to_each_other(remedy: str) -> str:
    fact = "the samples of a pack attend to each other, as they do without smartpad"
    return f"{fact}. {remedy} would keep them apart, which changes the loss"


def keeps_samples_apart(facts: RunFacts, settings: Settings) -> bool:
    """Of smartpad's own packs."""
    return settings.packing_strategy != "wrapped" and not facts.packs_attend


def explain_packing(packing: Packing | None, facts: RunFacts) -> list[str]:
    if packing is None:
        return [attend_to_each_other(facts.isolation_hint)] if facts.isolation_hint else []
    what = "the data" if packing.training else "the evaluation data"
    line = f"packing: {packing.strategy} packs {what} into rows of {packing.capacity} tokens"
    if packing.isolated:
        return [f"{line}, whose samples do not attend to each other"]
    chosen = "wrapped" if packing.strategy == "wrapped" else "the host's plain `packing`"
    return [f"{line}, whose samples attend to each other, as {chosen} means"]
