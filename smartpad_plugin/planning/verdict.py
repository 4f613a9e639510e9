"""Says in plain words what smartpad does for a run, or why it does nothing. `plan` and the log both say this."""

from typing import NamedTuple

from ..config.facts import FLATTENERS, RunFacts
from .plan import Plan
from .step_rules import UNKNOWN_HOOK, UNVOUCHED
from .strategy import Strategy

CHANGES_THE_CURVE = "but that changes the loss curve"
FEW_SIZES = "a compiled model's few sizes"

_WITHIN_CALLS = "keeps the host's micro-batches but removes their padding within each call of the model"
_LEAST_SHARE = 0.02
_GROUPINGS = {
    "group_by_length": "batches similar lengths, which changes the loss curve",
    "group_by_prefix": "puts samples with a long common start into one step, which changes the loss curve",
}
_NOTHING_TO_SAVE = {
    "padding": "the host's batches have next to no padding that could go",
    "passes": "no larger pass than the host's is known to fit",
    "prompts": "no pass holds two samples with a long start in common",
    "logits": "nearly every token has a label",
    "layers": "neither a GPU nor `memory_limit` shows spare memory, so every layer is recomputed",
}


class Saved(NamedTuple):
    """The share of the stock host's work that each gain leaves out, or None if that is not known."""

    padding: float | None = None
    prompts: float | None = None
    passes: float | None = None
    logits: float | None = None
    layers: float | None = None

    def is_nothing(self, gain: str) -> bool:
        share = getattr(self, gain, None)
        return share is not None and share < _LEAST_SHARE


def gains(strategy: Strategy, facts: RunFacts, plan: Plan, saved: Saved | None = None) -> dict[str, str]:
    """What the run gains by, and how. What has nothing to work on, by the config or by `saved`, is left out."""
    saved = _with_config(saved, facts)
    found = _turned_on(strategy, facts, saved)
    aligns = strategy.level == "none" and strategy.uses("pad") and not (facts.host_layout or facts.host_packs)
    if aligns and facts.training and plan.pad_to_multiple_of < facts.host_multiple:
        found["multiple"] = f"pads to a multiple of {plan.pad_to_multiple_of}, not the host's {facts.host_multiple}"
    return {name: how for name, how in found.items() if not saved.is_nothing(_kind(name))}


def _idle(strategy: Strategy, facts: RunFacts, saved: Saved | None) -> list[str]:
    """Why the rest of what is turned on saves nothing."""
    saved = _with_config(saved, facts)
    kinds = dict.fromkeys(map(_kind, _turned_on(strategy, facts, saved)))
    return [_NOTHING_TO_SAVE[kind] for kind in kinds if saved.is_nothing(kind)]


def _with_config(saved: Saved | None, facts: RunFacts) -> Saved:
    return (saved or Saved())._replace(logits=0) if facts.tuning.labels_prompts else saved or Saved()


def _kind(gain: str) -> str:
    return "padding" if gain in ("calls", "multiple") else gain


def _turned_on(strategy: Strategy, facts: RunFacts, saved: Saved) -> dict[str, str]:
    if not facts.training:
        return {}
    settings, several = strategy.settings, strategy.uses("regroup") and facts.accumulation > 1
    rows = facts.micro_batch * (2 if strategy.pairs else 1)
    has_padding = rows > 1 or facts.stock_multiple >= 64 or saved.padding is not None
    padded = strategy.lays_out and not strategy.packed and has_padding
    fills_rows = facts.host_packs and facts.host_layout not in FLATTENERS and not settings.packing
    has_tails = strategy.lays_out and fills_rows and (facts.stage != "pt" or facts.pad_to_max_length)
    memory = "memory requires, on a GPU" if settings.memory_limit == "auto" else "`memory_limit` requires"
    found = {
        "packing": settings.packing and "packs the samples into full rows, which changes the loss curve",
        "grouping": _GROUPINGS.get(settings.batching),
        "padding": (padded and strategy.layout == "flatten" and "removes the padding between samples")
        or (has_tails and "removes the padding at the end of each pack")
        or (padded and several and "batches similar lengths within each step"),
        "calls": strategy.uses("call") and not strategy.packed and has_padding and _WITHIN_CALLS,
        "passes": several
        and strategy.uses("merge")
        and f"runs a step's {facts.accumulation} micro-batches in fewer passes",
        "prompts": (strategy.uses("share") and strategy.pairs and "computes a pair's prompt once")
        or (
            strategy.uses("share") and saved.prompts is not None and "computes a start that samples have in common once"
        ),
        "logits": strategy.uses("skip") and "makes logits only where there is a label",
        "layers": strategy.uses("keep") and f"recomputes only the layers that {memory}",
        "sharding": strategy.uses("shard") and f"splits each pass over {strategy.degree} ranks",
    }
    return {name: how for name, how in found.items() if how}


def verdict(strategy: Strategy, facts: RunFacts, plan: Plan, saved: Saved | None = None, sure: bool = True) -> str:
    """Unless it is `sure` of the model, it promises nothing."""
    if not plan.enabled:
        off = f"{facts.unsupported} builds its own batches" if facts.unsupported else "it is switched off"
        return f"smartpad does nothing here: {off}."
    if not facts.training:
        return "There is nothing to speed up: this config does not train."
    keeps = strategy.level == "none" and not strategy.settings.packing and strategy.layout == "host"
    if found := list(gains(strategy, facts, plan, saved).values()):
        *first, last = found
        unless = "" if sure else "If this is a text model that it knows, "
        rest = f" It keeps the host's batches, because {_why_kept(strategy, facts)}" if keeps else ""
        return f"{unless}smartpad {', '.join([*first, f'and {last}']) if first else last}.{rest}"
    aligns = f" It still aligns batches to {plan.pad_to_multiple_of}." if plan.rounding.least_multiple > 1 else ""
    if keeps:
        return f"smartpad will not make this run faster: {_why_kept(strategy, facts)}{aligns}"
    alone = "a micro-batch of one row has no padding" if facts.micro_batch == 1 else strategy.why_not("flatten")
    reasons = [*([] if saved and saved.padding is not None else [alone]), *_idle(strategy, facts, saved)]
    return f"smartpad will not make this run faster: {'; '.join(filter(None, reasons))}.{aligns}"


def _why_kept(strategy: Strategy, facts: RunFacts) -> str:
    """The reason and its remedy. Of several reasons, it is the one that leaves no way to remove padding."""
    last = strategy.ruled_out.get("call") if "regroup" in strategy.ruled_out else None
    reason = last if last not in (None, UNVOUCHED) else strategy.why_not("flatten")
    return f"{reason}. {_remedy(strategy, facts, last)}"


def _remedy(strategy: Strategy, facts: RunFacts, ruled_out: str | None) -> str:
    settings = strategy.settings
    if not ruled_out and (settings.batching == "host" or settings.padding_side == "left"):
        return f"Set `smartpad.{'batching' if settings.batching == 'host' else 'padding_side'}: auto` to change that."
    if ruled_out and ruled_out.endswith(UNKNOWN_HOOK):
        return "If it does, register `smartpad_plugin.read_only(hook)`, or list its package in that setting."
    if ruled_out == UNVOUCHED:
        return "If that loss reads no padded position, `smartpad.batching: flatten` removes the padding."
    if setting := (facts.host_layout if facts.keeps_layout else None) or facts.batch_effect:
        may = "but that may change the loss curve" if facts.keeps_layout else CHANGES_THE_CURVE
        return f"Without {setting} smartpad could remove the padding, {may}."
    if facts.sharding.engine == "ringmaster" and facts.sharding.ring == 1 and facts.micro_batch > 1:
        return "With FlashAttention, the host's `batch_flattening: true` removes the padding, and smartpad aligns it."
    if strategy.ruled_out.get("merge", "").startswith(FEW_SIZES):
        return f"More `gradient_accumulation_steps` would fill those sizes better, {CHANGES_THE_CURVE}."
    if facts.sharding.in_effect or facts.compiled:
        cause = "`torch_compile`" if facts.compiled else "sequence parallelism"
        return f"Without {cause} smartpad could remove the padding."
    return "No setting of smartpad's changes that."
