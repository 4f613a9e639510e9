"""Times a trainer's optimizer steps, and counts what it draws and what reaches its model's layers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, islice
from statistics import median
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback

from smartpad_plugin import read_only
from smartpad_plugin.arrays import Ints
from smartpad_plugin.patching import around


@dataclass
class Meter(TrainerCallback):
    """A step's time runs from fetching its data to the end of its update.

    With a `stride`, only every stride-th step of the epoch is trained. A short run then samples the whole of an
    order that length grouping has sorted, and not only its longest part.
    """

    stride: int = 1
    warm_up: int = 1
    """Steps that are left out. The first holds smartpad's probe, and the next few measure its passes."""
    hooks: bool = True
    """False leaves a compiled model alone, and counts no passes or positions."""
    seconds: list[float] = field(default_factory=list)
    rows: list[list[Ints]] = field(default_factory=list)
    """The tokens of each row that the host drew, by timed step."""
    computed_tokens: int = 0
    positions: int = 0
    passes: int = 0
    gpu_peak: int = 0
    _drawn: list[Any] = field(default_factory=list)
    _masks: list[torch.Tensor] = field(default_factory=list)
    _start: float = 0.0

    def follow(self, trainer: Any) -> None:
        def fetch(original: Callable[..., Any], batches: Iterator[Any], count: int, device: Any) -> Any:
            for _ in islice(batches, (self.stride - 1) * count):
                pass
            self._start = _now()
            self._drawn, labels = original(batches, count, device)
            return self._drawn, labels

        def note(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            if torch.is_grad_enabled():
                ids, mask = args[0] if args else kwargs["input_ids"], kwargs.get("attention_mask")
                self._masks.append(mask if getattr(mask, "shape", None) == ids.shape else ids)

        around(trainer, "get_batch_samples", fetch)
        model = next(module for module in trainer.model.modules() if isinstance(module, PreTrainedModel))
        if self.hooks:
            model.base_model.register_forward_pre_hook(read_only(note), with_kwargs=True)
        trainer.add_callback(self)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._masks = []  # The probe's passes come before.

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(_now() - self._start)
        if torch.cuda.is_available():  # Axolotl resets the peak whenever it logs.
            self.gpu_peak = max(self.gpu_peak, torch.cuda.max_memory_allocated())
        drawn, masks, self._drawn, self._masks = self._drawn, self._masks, [], []
        if len(self.seconds) > self.warm_up:
            # The benchmarks' tokenizers keep id 0 for padding alone.
            self.rows.append([row[row != 0] for batch in drawn for row in batch["input_ids"].cpu().numpy()])
            self.passes += len(masks)
            self.computed_tokens += sum(int(mask.count_nonzero()) for mask in masks)
            self.positions += sum(mask.numel() for mask in masks)

    @property
    def real_tokens(self) -> int:
        return sum(len(row) for rows in self.rows for row in rows)

    @property
    def passes_per_step(self) -> float:
        return self.passes / (len(self.seconds) - self.warm_up)

    @property
    def padding(self) -> float:
        return 1 - self.computed_tokens / self.positions


def tokens_per_second(rounds: list[Meter]) -> float:
    """Each step counts with its median time over the rounds."""
    steps = zip(*(meter.seconds[meter.warm_up :] for meter in rounds), strict=True)
    return rounds[0].real_tokens / sum(map(median, steps))


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Yields a list that then holds the most bytes that tensors made inside the block took at once."""
    peak: list[int] = []
    if torch.cuda.is_available():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        yield peak
        peak.append(torch.cuda.max_memory_allocated() - before)
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        yield peak
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak.append(max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))))


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
