"""Records a host's training from the outside, in the same way with and without smartpad."""

import math
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments, set_seed

from ..data.collation.fields import pad_id_of, text_tokenizer
from ..data.tokens import input_embedding
from ..device.memory import DeviceMemory
from ..errors import ConfigError
from ..inspection.precision import fp8_layers
from ..models.parts import unwrap_model
from ..models.saving.layers import Layers
from ..passes.build import HostPass
from ..patching import Method, around
from ..probe.undisturbed import turn_dropout_off
from ..report.counts import Counts
from ..trainer.attach import attachment_of
from ..trainer.counter import TokenCounter
from .sketch import sketch_of

_PACE_WIDTH, _PACE_SECONDS = 256, 0.1
_LAST_BIT = {"float32": 2**-22, "tf32": 2**-10, "fp16": 2**-10, "bf16": 2**-7, "fp8": 2**-5, "int8": 2**-6}


class _Finished(BaseException):
    """Ends the host before it saves the model. Hosts catch and handle any `Exception`."""


class _Recorder(TrainerCallback):
    def __init__(self, rounds_otherwise: bool) -> None:
        self._rounds_otherwise = rounds_otherwise
        self._sketch: list[float] | None = None
        self.steps: list[dict[str, Any]] = []
        self.setup: dict[str, Any] = {}
        self._counted = Counts()
        self._peaks = [0]

    def follow(self, trainer: Any) -> None:
        self._trainer = trainer
        if attachment := attachment_of(trainer):
            self._counter = attachment.counter
        else:
            pad_id = pad_id_of(None, text_tokenizer(trainer.processing_class))
            self._counter = TokenCounter(trainer, pad_id, bool(trainer.args.torch_compile))
            self._layers = Layers(trainer.model)
            around(trainer, "training_step", self._count)
        trainer.args.logging_nan_inf_filter = False  # It would log a loss that is not finite as 0.
        for callback in list(trainer.callback_handler.callbacks):
            if any(cls.__module__.startswith("transformers.integrations") for cls in type(callback).__mro__):
                trainer.remove_callback(callback)  # These report to services.
        trainer.add_callback(self)
        for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
            turn_dropout_off(model)  # Two layouts would draw other masks.
            if self._rounds_otherwise and (embedding := input_embedding(unwrap_model(model))):
                embedding.register_forward_hook(partial(_nudged, _LAST_BIT[_precision(trainer)]))

    def _count(self, training_step: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._counter.counting(HostPass(inputs)) as tally:
            loss = training_step(model, inputs, *args, **kwargs)
        kept = self._layers.kept_by_host()
        self._counter.add({**tally, "recomputed": tally.get("positions", 0) * kept.count(False) / max(len(kept), 1)})
        return loss

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._trainer.is_deepspeed_enabled:  # It steps within the last backward pass.
            around(self._trainer.model_wrapped, "step", self._before_deepspeeds_step)
        self._start = time.perf_counter()

    def _before_deepspeeds_step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.model_wrapped.is_gradient_accumulation_boundary():
            self._take_sketch(import_module("deepspeed.utils").safe_get_full_grad)
        return step(*args, **kwargs)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if not self._trainer.is_deepspeed_enabled:
            self._take_sketch(attrgetter("grad"))

    def _take_sketch(self, gradient_of: Callable[[nn.Parameter], torch.Tensor | None]) -> None:
        torch.zeros((), device=self._trainer.args.device).item()  # The backward pass has to end on the run's time.
        start, trained = time.perf_counter(), filter(attrgetter("requires_grad"), self._trainer.model.parameters())
        self._sketch = sketch_of(map(gradient_of, trained))
        self._start += time.perf_counter() - start

    def on_step_end(self, args: TrainingArguments, *rest: Any, **kwargs: Any) -> None:
        before, self._counted = self._counted, self._counter.total()
        counts, end = self._counted - before, time.perf_counter()
        step = {"seconds": end - self._start, "loss": None, "grad_norm": None, **asdict(counts), **_pace(args.device)}
        self.steps.append(step | {"sketch": self._sketch})
        self._sketch = None
        if memory := DeviceMemory.of(args.device):  # Axolotl resets the peak whenever it logs.
            self._peaks.append(memory.peak())
        self._start += time.perf_counter() - end

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" in logs and self.steps:  # JSON has no NaN.
            given = {key: float(logs[key]) for key in ("loss", "grad_norm") if logs.get(key) is not None}
            self.steps[-1] |= {key: value for key, value in given.items() if math.isfinite(value)}

    def on_train_end(self, args: TrainingArguments, *rest: Any, **kwargs: Any) -> None:
        attachment, memory = attachment_of(self._trainer), DeviceMemory.of(args.device)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.setup = {
            "device": memory.name if memory else args.device.type.upper(),
            "peak_memory_bytes": max(self._peaks) if memory else resident,
            "batching": attachment and (attachment.run.settings.other_samples or attachment.strategy.layout),
            "pad_to_multiple_of": attachment and attachment.plan.pad_to_multiple_of,
            "precision": _precision(self._trainer),
            "mends": attachment.run.log.fixes if attachment else [],  # The key is part of `compare.json`.
        }
        raise _Finished


def _nudged(share: float, module: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
    """It is no further off than by a rounding, after which every later one falls otherwise."""
    return output * (1 + share)


def _precision(trainer: Any) -> str:
    """The coarsest that the model computes in."""
    args, modules = trainer.args, list(trainer.model.modules())
    kinds = {weight.dtype for weight in trainer.model.parameters()} | {
        vars(module).get("compute_dtype") for module in modules
    }
    mixed = trainer.accelerator.mixed_precision
    found = {
        "fp8": any(fp8_layers(trainer.model)),
        "int8": torch.int8 in kinds,  # It rounds the activations too.
        "bf16": args.bf16 or mixed == "bf16" or torch.bfloat16 in kinds,
        "fp16": args.fp16 or mixed == "fp16" or torch.float16 in kinds,
        "tf32": args.device.type == "cuda" and args.tf32,
    }
    return next((name for name, is_used in found.items() if is_used), "float32")


def _pace(device: torch.device) -> dict[str, float]:
    """How often a fixed product runs in a second, and the share of that time in which this thread had no core."""
    square, count = torch.ones(_PACE_WIDTH, _PACE_WIDTH, device=device), 0
    (square @ square).sum().item()
    start, own = time.perf_counter(), time.thread_time()
    while (seconds := time.perf_counter() - start) < _PACE_SECONDS:
        (square @ square).sum().item()
        count += 1
    return {"pace": count / seconds, "waiting": max(1 - (time.thread_time() - own) / seconds, 0)}


def record_training(start_host: Callable[[], None], rounds_otherwise: bool) -> dict[str, Any]:
    """Patches Trainer for the rest of the process."""
    recorder, original = _Recorder(rounds_otherwise), Trainer.train

    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.follow(trainer)
        return original(trainer, *args, **kwargs)

    Trainer.train = train  # type: ignore[method-assign, assignment]
    set_seed(0)  # Some hosts make adapters and new heads before they set their seed.
    try:
        start_host()
    except _Finished:
        if not recorder.steps:
            raise ConfigError("the run took no step. Check that the data set has enough samples.") from None
        return {**recorder.setup, "steps": recorder.steps}
    raise ConfigError("this config trains no transformers.Trainer, so there is nothing to compare.")
