"""Chooses the side on which training batches are padded."""

from typing import Literal

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..errors import ConfigError

Side = Literal["left", "right"]


def choose_side(facts: RunFacts, settings: Settings) -> Side:
    if settings.padding_side != "left":
        return "right"
    if facts.sharding.shards > 1:
        reason = "sequence parallelism discards the attention mask, so samples would attend to the padding"
    elif facts.stage == "rm" and facts.scores_by_position:
        reason = "this reward model reads its score at a position that it counts from the start of the row"
    elif facts.stage in ("kto", "orpo", "simpo"):
        reason = f"the {facts.stage} trainer gives the model no positions, so they would count the padding"
    elif settings.packing or settings.packs_evaluation or facts.host_layout:
        reason = f"{facts.host_layout or '`smartpad.packing`'} lays out the batches"
    else:
        return "left"
    raise ConfigError(f"`smartpad.padding_side: left` would corrupt the results: {reason}. Use auto or right.")
