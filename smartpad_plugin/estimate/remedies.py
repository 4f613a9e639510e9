"""Finds the changes of a config under which a run that does not fit would."""

from collections.abc import Iterator
from dataclasses import replace

from ..config.facts import RunFacts
from ..config.tuning import Adapter, Zero, quantised_bytes
from .expect import expected_strategy
from .memory import Room, Side

Change = tuple[str, RunFacts]
"""The advice, and the run that follows it."""

# A shorter limit is no remedy.
_SHORTEST_LIMIT = 256
_RANKS = (2, 4, 8, 16, 32, 64)
_QLORA_KEYS = {
    "llamafactory": "`finetuning_type: lora` and `quantization_bit: 4`",
    "axolotl": "`adapter: qlora` and `load_in_4bit: true`",
}
_FSDP_KEYS = {"llamafactory": "`fsdp: full_shard`", "axolotl": "`fsdp_version: 2` and an `fsdp_config`"}


def remedies(side: Side, room: Room, length: int, prompt_share: float) -> Iterator[str]:
    """Each is enough by itself. Another change comes with a shorter limit only where that alone would not help."""
    assert side.strategy is not None
    facts, settings, key = side.facts, side.strategy.settings, side.facts.length_key
    longest = side.longest(room, prompt_share)
    if has_room := longest >= min(_SHORTEST_LIMIT, length // 2 + 1):
        yield f"lower {key} to {longest}"
    for changes in (_smaller_micro_batch(side), _qlora(facts), _sharding(facts)):
        tried = [
            (advice, Side(changed, side.model, expected_strategy(changed, settings)).longest(room, prompt_share))
            for advice, changed in changes
        ]
        found = [advice for advice, most in tried if most >= length]
        if not has_room:
            found += [f"{advice}, and lower {key} to {most}" for advice, most in tried if most >= _SHORTEST_LIMIT]
        yield from found[:1]


def _smaller_micro_batch(side: Side) -> Iterator[Change]:
    if side.facts.micro_batch > 1 and not side.uses("merge"):
        yield "use a micro-batch of 1", replace(side.facts, micro_batch=1, accumulation=side.facts.micro_batch)


def _qlora(facts: RunFacts) -> Iterator[Change]:
    tuning = facts.tuning
    if tuning.weight_bytes >= 1 and not (facts.model.bits or facts.zero_3) and facts.host in _QLORA_KEYS:
        tuning = replace(tuning, adapter=tuning.adapter or Adapter(), weight_bytes=quantised_bytes(4))
        yield f"use QLoRA, by {_QLORA_KEYS[facts.host]}", replace(facts, tuning=tuning)


def _sharding(facts: RunFacts) -> Iterator[Change]:
    """By FSDP, which takes more kinds of run than ZeRO-3 does. Neither takes weights in 8 bits, or stored quantised."""
    tuning, how = facts.tuning, ""
    if facts.model.bits or 1 <= tuning.weight_bytes < 2 or facts.host not in _FSDP_KEYS:
        return
    if tuning.zero.stage < 3:
        how = f" by {_FSDP_KEYS[facts.host]}{' in place of `deepspeed`' * tuning.zero.deepspeed}"
        facts = replace(facts, tuning=replace(tuning, zero=Zero(3)))
    for ranks in (ranks for ranks in _RANKS if ranks >= facts.ranks):
        yield f"shard the weights{how} over {ranks} GPUs (`--world-size {ranks}`)", replace(facts, world_size=ranks)
