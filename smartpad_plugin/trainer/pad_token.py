"""Settles the pad token on a live trainer."""

from collections.abc import Mapping
from typing import Any

import torch

from ..data.collation.fields import text_tokenizer
from ..data.randomness import same_random_state
from ..data.tokens import embedding_rows, input_embedding, set_pad_token, share_pad_id
from ..errors import ConfigError
from ..models.parts import find_model, models_of, pools
from ..patching import Method
from ..protocols import Trainer
from ..run import Run
from .first_samples import first_samples, unknown_collator


def settle_pad_token(trainer: Trainer, tokenizer: Any, run: Run) -> tuple[str | None, list[str]]:
    """Returns the token and the lines that explain it. A trainer without a tokenizer has none."""
    collator = trainer.data_collator
    given = (text_tokenizer(owner) for owner in (tokenizer, getattr(collator, "tokenizer", None)))
    tokenizers = [candidate for candidate in given if hasattr(candidate, "convert_tokens_to_ids")]
    if not tokenizers:
        return None, []
    models = [find_model(model) or model for model in models_of(trainer, trainer.model)]
    wanted, rows, own = run.settings.pad_token, embedding_rows(models[0]), tokenizers[0].pad_token
    if wanted == "auto" and own is None and _needs_none(trainer, run):
        return None, ["pad token: none, since the collator works without one"]
    reasons = [set_pad_token(candidate, wanted, rows) for candidate in tokenizers]
    lines = [run.pad_token_reason or reasons[0]]
    pad_id, changed = tokenizers[0].pad_token_id, wanted != "auto" or tokenizers[0].pad_token != own
    for model in models:
        if changed or not pools(model):  # A classifier finds the end of a row by its config's id.
            share_pad_id(model, pad_id)
    # TRL's collators keep the id and no tokenizer.
    if changed and "pad_token_id" in getattr(collator, "__dict__", ()):
        collator.pad_token_id = pad_id

    embedding, eos_id = input_embedding(models[0]), getattr(tokenizers[0], "eos_token_id", None)
    if eos_id is not None and getattr(embedding, "padding_idx", None) == eos_id and embedding.weight.requires_grad:
        lines.append(
            "this checkpoint's config makes EOS the embedding's `padding_idx`, so that row is not trained as an "
            "input. To train it, set `pad_token_id` to null in the model's config.json."
        )
    return str(tokenizers[0].pad_token), lines


def _needs_none(trainer: Trainer, run: Run) -> bool:
    """A collator or a model that masks by the pad id would mask EOS, once that is the pad token."""
    collator = trainer.data_collator
    known = not unknown_collator(collator, run.facts.host)
    if known and not pools(trainer.model):
        return False
    if not (samples := first_samples(trainer)):
        return not hasattr(collator, "tokenizer")
    try:
        with same_random_state():
            collator(samples[: trainer.args.per_device_train_batch_size])
    except Exception:  # Whatever it raises, the run would have too.
        return False
    return True


class PadIdCheck:
    """Stops at the first step if the data came padded with an id that the model cannot embed."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._done = False

    def check_once(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        batches, count = original(*args, **kwargs)
        model = find_model(self._trainer.model)
        # A model for images or audio may take ids past its embedding as placeholders.
        if not self._done and model and model.config.get_text_config() is model.config:
            for batch in batches:
                _check_ids(batch, embedding_rows(model))
        self._done = True
        return batches, count


def _check_ids(batch: Any, rows: int | None) -> None:
    ids: Any = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if rows and torch.is_tensor(ids) and ids.ndim == 2 and ids.numel() and (highest := int(ids.max())) >= rows:
        raise ConfigError(
            f"`input_ids` holds the id {highest}, but the model embeds only {rows} tokens. If the data came padded "
            "with it, tokenise it again without padding. Otherwise call `resize_token_embeddings` on the model."
        )
