"""Records a host's training from the outside, in the same way with and without smartpad."""

import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from ..data.collation.fields import pad_id_of, text_tokenizer
from ..errors import ConfigError
from ..report.counts import Counts
from ..seams import around
from ..trainer.attach import attachment_of
from ..trainer.counter import TokenCounter


class _Finished(BaseException):
    """Ends the host before it saves the model. Hosts catch and handle any `Exception`."""


class _Recorder(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.setup: dict[str, Any] = {}
        self._counted = Counts()

    def follow(self, trainer: Any) -> None:
        self._trainer = trainer
        if attachment := attachment_of(trainer):
            self._counter = attachment.counter
        else:
            pad_id = pad_id_of(None, text_tokenizer(trainer.processing_class))
            self._counter = TokenCounter(trainer, pad_id, bool(trainer.args.torch_compile))
            around(trainer, "training_step", self._counter.count_batch)
        for callback in list(trainer.callback_handler.callbacks):
            if any(cls.__module__.startswith("transformers.integrations") for cls in type(callback).__mro__):
                trainer.remove_callback(callback)  # These report to services.
        trainer.add_callback(self)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        before, self._counted = self._counted, self._counter.total()
        counts = self._counted - before
        self.steps.append({"seconds": time.perf_counter() - self._start, "loss": None, **asdict(counts)})

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if "loss" in logs and self.steps:
            self.steps[-1]["loss"] = float(logs["loss"])

    def on_train_end(self, args: Any, *rest: Any, **kwargs: Any) -> None:
        attachment, cuda = attachment_of(self._trainer), args.device.type == "cuda"
        card = attachment.memory.card if attachment else None
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.setup = {
            "device": torch.cuda.get_device_name() if cuda else args.device.type.upper(),
            "peak_memory_bytes": (card.highest() if card else torch.cuda.max_memory_allocated()) if cuda else resident,
            "batching": attachment and ("packing" if attachment.run.settings.packing else attachment.decision.layout),
            "pad_to_multiple_of": attachment and attachment.plan.pad_to_multiple_of,
        }
        raise _Finished


def record_training(start_host: Callable[[], None]) -> dict[str, Any]:
    """Patches Trainer for the rest of the process."""
    recorder, original = _Recorder(), Trainer.train

    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.follow(trainer)
        return original(trainer, *args, **kwargs)

    Trainer.train = train
    try:
        start_host()
    except _Finished:
        return {**recorder.setup, "steps": recorder.steps}
    raise ConfigError("this config trains no transformers.Trainer, so there is nothing to compare.")
