"""Records what a training run does, from the outside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import Trainer


@dataclass
class Record:
    trainer: Any = None
    batches: list[dict[str, Any]] = field(default_factory=list)
    """The arguments of each forward pass that trains."""
    eval_batches: list[dict[str, Any]] = field(default_factory=list)

    def logged(self, key: str) -> list[float]:
        return [float(entry[key]) for entry in self.trainer.state.log_history if key in entry]

    @property
    def lengths(self) -> list[int]:
        return [batch["input_ids"].shape[1] for batch in self.batches]

    @property
    def weights(self) -> torch.Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.trainer.model.parameters()])

    @property
    def padding(self) -> float:
        positions = sum(batch["input_ids"].numel() for batch in self.batches)
        return 1 - sum(int(batch["attention_mask"].sum()) for batch in self.batches) / positions

    def follow(self, trainer: Any) -> None:
        def note(module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
            inputs = {"input_ids": args[0], **kwargs} if args else dict(kwargs)
            if torch.is_grad_enabled():
                self.batches.append(inputs)
            elif getattr(trainer.callback_handler, "eval_dataloader", None) is not None:
                self.eval_batches.append(inputs)

        self.trainer = trainer
        trainer.model.register_forward_pre_hook(note, with_kwargs=True)


@contextmanager
def watching(prepare: Callable[[Any], None] | None = None) -> Iterator[Record]:
    """Follow the first trainer that starts to train or evaluate. `prepare` gets it just before."""
    record = Record()
    originals = {name: getattr(Trainer, name) for name in ("train", "evaluate", "predict")}

    def following(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            if record.trainer is None:
                record.follow(trainer)
                if prepare:
                    prepare(trainer)
            return original(trainer, *args, **kwargs)

        return method

    for name, original in originals.items():
        setattr(Trainer, name, following(original))
    try:
        yield record
    finally:
        for name, original in originals.items():
            setattr(Trainer, name, original)
