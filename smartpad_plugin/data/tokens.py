"""Gives a tokenizer and its model one pad token."""

import logging
from typing import Any

from ..config.settings import read_pad_token
from ..planning.pad_token import choose_pad_token
from .collation.fields import text_tokenizer

_LOGGER = logging.getLogger("smartpad")


def ensure_pad_token(tokenizer: Any, model: Any = None, pad_token: str = "auto") -> int:
    """Keep a valid pad token, or else take EOS, or else UNK. Returns its id. The vocabulary never grows.

    Args:
        tokenizer: A tokenizer or a processor. Call this before tokenising.
        model: If given, the token needs an embedding in it, and its configs get the id. The embedding's
            `padding_idx` stays as it is, so EOS is still trained.
        pad_token: `auto`, `eos`, `unk`, or a token of the vocabulary.
    """
    tokenizer = text_tokenizer(tokenizer)
    _LOGGER.info("smartpad: %s", set_pad_token(tokenizer, read_pad_token(pad_token), embedding_rows(model)))
    if model is not None:
        share_pad_id(model, tokenizer.pad_token_id)
    return int(tokenizer.pad_token_id)


def set_pad_token(tokenizer: Any, wanted: str, embeddings: int | None) -> str:
    """Returns the line that explains the choice."""

    def is_usable(token: str) -> bool:
        index = tokenizer.convert_tokens_to_ids(token)
        # An unknown token gets UNK's id, so the way back has to be checked too.
        if index is None or index < 0 or tokenizer.convert_ids_to_tokens(index) not in (token, token.encode()):
            return False
        return embeddings is None or index < embeddings

    names = (getattr(tokenizer, f"{kind}_token", None) for kind in ("pad", "eos", "unk"))
    pad, eos, unk = (None if name is None else str(name) for name in names)
    token, reason = choose_pad_token(wanted, pad, eos, unk, is_usable)
    if token != pad:
        tokenizer.pad_token = token
    return reason


def embedding_rows(model: Any) -> int | None:
    return getattr(input_embedding(model), "num_embeddings", None)


def input_embedding(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def share_pad_id(model: Any, pad_id: int) -> None:
    config = getattr(model, "config", None)
    text_config = config.get_text_config() if config is not None and hasattr(config, "get_text_config") else None
    for owner in (config, text_config, getattr(model, "generation_config", None)):
        if owner is not None:
            owner.pad_token_id = pad_id
