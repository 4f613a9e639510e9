"""Warns when the first batches would teach the model nothing, or not to stop."""

from collections.abc import Mapping
from typing import Any

import torch

from ...config.facts import RunFacts
from ...data.collation.fields import IGNORE_INDEX, text_tokenizer
from ...models.parts import pools
from ...patching import Method
from ...samples.fetch import fetch
from ..attachment import Attachment

_ROWS = 16


class Supervision:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._rows = 0
        self._any_label = False
        self._done = False

    @staticmethod
    def applies(facts: RunFacts) -> bool:
        """A shard sees only part of each sample, and a reward model's labels are not trained on."""
        return not facts.sharding.in_effect and facts.stage != "rm"

    def check_labels(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        batches, denominator = original(*args, **kwargs)
        if not self._done and batches:
            self._look_at([_supervised(batch) for batch in fetch(batches)[0]])
        return batches, denominator

    def _look_at(self, labels: list[Any]) -> None:
        stops = self._stop_ids()
        if any(rows is None or any(bool((rows == stop).any()) for stop in stops) for rows in labels):
            self._done = True
            return
        self._rows += sum(map(len, labels))
        self._any_label |= any(bool((rows != IGNORE_INDEX).any()) for rows in labels)
        state, log = self._attachment.trainer.state, self._attachment.run.log
        self._done = self._rows >= _ROWS or state.global_step + 1 >= state.max_steps
        if self._done and not self._any_label:
            log.warning(
                f"the first {self._rows} rows supervise no token at all, so the model learns nothing from them. "
                "Check the template, and that the length limit leaves room for the answer."
            )
        elif self._done and stops:
            log.warning(
                f"the first {self._rows} rows supervise no EOS token, so the model may never learn to stop. Check "
                "that the template ends answers with EOS, and that the length limit does not cut it off."
            )

    def _stop_ids(self) -> set[int]:
        model = self._attachment.trainer.model
        if pools(model):
            return set()
        owners = text_tokenizer(self._attachment.tokenizer), getattr(model, "generation_config", None)
        given = [getattr(owner, "eos_token_id", None) for owner in owners]
        return {stop for ids in given if ids is not None for stop in (ids if isinstance(ids, list) else [ids])}


def _supervised(batch: Any) -> Any:
    """The labels of a batch that teaches its own tokens. None where they are classes, or tokens of another text."""
    ids: Any = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not torch.is_tensor(ids):
        return None
    if "completion_mask" in batch:
        return ids.masked_fill(batch["completion_mask"] == 0, IGNORE_INDEX)
    labels: Any = batch.get("labels")
    if not torch.is_tensor(labels) or labels.shape != ids.shape:
        return None
    return labels if ((labels == ids) | (labels == IGNORE_INDEX)).all() else None
