"""Says in a sentence or two what a decision does for a run, or why it does nothing and what would change that."""

from ..config.facts import FLATTENERS, RunFacts
from .decision import Decision
from .plan import Plan
from .step_rules import UNVOUCHED

_WITHIN_CALLS = "keeps the host's micro-batches but removes their padding within each call of the model"


def gains(decision: Decision, facts: RunFacts) -> dict[str, str]:
    """What the run gains by, and how. A transform that has nothing to work on is left out."""
    if not facts.training:
        return {}
    rows = facts.micro_batch * (2 if decision.pairs else 1)
    wide = facts.host_multiple > 64 or facts.pad_to_max_length
    padded = decision.lays_out and not decision.packed and (rows > 1 or wide)
    several = decision.moves_samples and facts.accumulation > 1
    packing = decision.settings.packing
    fills_rows = facts.host_packs and facts.host_layout not in FLATTENERS and not packing
    has_tails = decision.lays_out and fills_rows and (facts.stage != "pt" or facts.pad_to_max_length)
    found = {
        "packing": packing and "packs the samples into full rows, which changes what a step holds",
        "grouping": decision.layout == "group_by_length" and "batches similar lengths, which changes the loss curve",
        "padding": (padded and decision.layout == "flatten" and "removes the padding between samples")
        or (has_tails and "removes the padding at the end of each pack")
        or (padded and several and "batches similar lengths within each step"),
        "calls": decision.unpads and not decision.packed and (rows > 1 or wide) and _WITHIN_CALLS,
        "passes": several and decision.merges and f"runs a step's {facts.accumulation} micro-batches in fewer passes",
        "prompts": decision.shares and decision.pairs and "computes a pair's prompt once",
        "logits": decision.skips_unlabelled and "makes logits only where there is a label",
        "layers": decision.keeps_layers and "recomputes only the layers that memory requires",
        "sharding": decision.shards and f"splits each pass over {decision.degree} ranks",
    }
    return {name: how for name, how in found.items() if how}


def verdict(decision: Decision, facts: RunFacts, plan: Plan) -> str:
    if not plan.enabled:
        off = f"{facts.unsupported} builds its own batches" if facts.unsupported else "it is switched off"
        return f"smartpad does nothing here: {off}."
    if not facts.training:
        return "There is nothing to speed up: this config does not train."
    if found := list(gains(decision, facts).values()):
        *first, last = found
        return f"smartpad {', '.join([*first, f'and {last}']) if first else last}."
    aligns = f" It still aligns batches to {plan.pad_to_multiple_of}." if plan.rounding.least_multiple > 1 else ""
    if decision.level != "none":
        return f"smartpad will not make this run faster: its micro-batches have no padding and cannot merge.{aligns}"
    reason = decision.transforms()["flatten"]
    return f"smartpad will not make this run faster: {reason}. {_remedy(decision, facts)}{aligns}"


def _remedy(decision: Decision, facts: RunFacts) -> str:
    settings = decision.settings
    if settings.batching == "host" or settings.padding_side == "left":
        return f"Set `smartpad.{'batching' if settings.batching == 'host' else 'padding_side'}: auto` to change that."
    if decision.declined.get("call") == UNVOUCHED:
        return "If that loss reads no padded position, `smartpad.batching: flatten` removes the padding."
    if setting := (facts.host_layout if facts.keeps_layout else None) or facts.batch_effect:
        return f"Without {setting}, smartpad would lay out the batches."
    if facts.sharding.engine == "ringmaster" and facts.sharding.ring == 1 and facts.micro_batch > 1:
        return "With FlashAttention, the host's `batch_flattening: true` removes the padding, and smartpad aligns it."
    if decision.compiled and decision.left_alone:
        return "More `gradient_accumulation_steps` would fill those sizes better."
    if facts.sharding.in_effect or decision.compiled:
        return f"Only a run without {'`torch_compile`' if decision.compiled else 'it'} can be laid out."
    return "No setting of smartpad's changes that."
