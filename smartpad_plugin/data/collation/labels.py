"""Gives real EOS tokens their labels back, where a collator masks padding by an id that EOS shares."""

from collections.abc import MutableMapping
from typing import Any


def pads_with_eos(tokenizer: Any) -> bool:
    pad_id = getattr(tokenizer, "pad_token_id", None)
    return pad_id is not None and pad_id == getattr(tokenizer, "eos_token_id", None)


def label_every_real_token(collator: Any, batch: MutableMapping[str, Any]) -> None:
    """For causal language modelling, where the labels are the ids.

    Only the first EOS of a run is real. The rest is padding that the data came with, which a mask may not mark.
    """
    ids = batch["input_ids"]
    eos = ids == collator.tokenizer.eos_token_id
    real = eos & ~eos.roll(1, dims=1)
    real[:, 0] = False
    if "attention_mask" in batch:
        real &= batch["attention_mask"] != 0
    batch["labels"] = ids.where(real, batch["labels"])
