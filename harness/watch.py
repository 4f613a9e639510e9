"""Records what a training run does, from the outside."""

import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from smartpad_plugin import read_only
from smartpad_plugin.models.parts import output_layer
from smartpad_plugin.patching import around


@dataclass
class Record:
    trainer: Any = None
    history: list[dict[str, Any]] | None = None
    final_weights: torch.Tensor | None = None
    wrapper: str = ""
    """The class that wrapped the model for training. Set by `detached`."""
    batches: list[dict[str, Any]] = field(default_factory=list)
    """The arguments of each forward pass that trains."""
    layer_batches: list[dict[str, Any]] = field(default_factory=list)
    """The same, as the layers get them."""
    eval_batches: list[dict[str, Any]] = field(default_factory=list)
    eval_layer_batches: list[dict[str, Any]] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    """The optimizer step that each of `batches` belongs to."""
    output_positions: list[int] = field(default_factory=list)
    """How many the output layer got in each pass that trains."""

    @property
    def trains(self) -> bool:
        """Whether the running pass does. The probe's passes have gradients too."""
        return torch.is_grad_enabled() and not in_probe()

    def logged(self, key: str) -> list[float]:
        return [float(entry[key]) for entry in self.history or self.trainer.state.log_history if key in entry]

    @property
    def lengths(self) -> list[int]:
        return [batch["input_ids"].shape[1] for batch in self.batches]

    @property
    def layer_lengths(self) -> list[int]:
        return [batch["input_ids"].shape[1] for batch in self.layer_batches]

    @property
    def weights(self) -> torch.Tensor:
        if self.final_weights is not None:
            return self.final_weights
        plain = (weight for weight in self.trainer.model.parameters() if not hasattr(weight, "quant_state"))
        return torch.cat([whole(weight).flatten() for weight in plain])

    @property
    def padding(self) -> float:
        return 1 - self.real_tokens / sum(batch["input_ids"].numel() for batch in self.layer_batches)

    @property
    def evaluated_tokens(self) -> int:
        return sum(int(batch["attention_mask"].sum()) for batch in self.eval_layer_batches)

    @property
    def real_tokens(self) -> int:
        """Those that the layers compute, so a shared start counts once."""
        return sum(int(batch["attention_mask"].sum()) for batch in self.layer_batches)

    @property
    def flattened(self) -> bool:
        """Positions alone do not show it: LLaMA-Factory gives them to the padded rows of Qwen's vision models."""
        return any("position_ids" in batch and len(batch["input_ids"]) == 1 for batch in self.layer_batches)

    def forget_batches(self) -> None:
        """From now on. They would count in a test of memory."""
        self.batches, self.layer_batches, self.eval_batches, self.eval_layer_batches = (deque(maxlen=0),) * 4

    def detached(self) -> "Record":
        """A copy without the trainer, which another process can load."""
        history, wrapper = self.trainer.state.log_history, type(self.trainer.model_wrapped).__name__
        return replace(self, trainer=None, history=history, final_weights=self.weights, wrapper=wrapper)

    def follow(self, trainer: Any) -> None:
        def evaluates() -> bool:
            begun = getattr(trainer.callback_handler, "eval_dataloader", None) is not None
            return begun and not torch.is_grad_enabled() and not in_probe()

        def note(module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
            inputs = {"input_ids": args[0], **kwargs} if args else dict(kwargs)
            if self.trains:
                self.batches.append(inputs)
                self.steps.append(trainer.state.global_step)
            elif evaluates():
                self.eval_batches.append(inputs)

        def note_layers(module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
            given = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}
            inputs = {"input_ids": args[0], **given} if args else given
            if self.trains:
                self.layer_batches.append(inputs)
            elif evaluates():
                self.eval_layer_batches.append(inputs)

        def note_output(module: Any, args: tuple) -> None:
            if self.trains and len(self.output_positions) < len(self.layer_batches):
                self.output_positions.append(args[0].shape[:-1].numel())

        self.trainer = trainer
        if getattr(trainer.args, "torch_compile", False):  # Hooks would become part of the graph.
            around(trainer, "compute_loss", partial(self._note_inputs, trainer))
            return
        inner = next(module for module in trainer.model.modules() if isinstance(module, PreTrainedModel))
        inner.base_model.register_forward_pre_hook(read_only(note_layers), with_kwargs=True)
        if inner.get_output_embeddings() is not None:
            output_layer(inner).register_forward_pre_hook(read_only(note_output))
        trainer.model.register_forward_pre_hook(read_only(note), with_kwargs=True)

    def _note_inputs(self, trainer: Any, original: Callable[..., Any], model: Any, inputs: Any, **options: Any) -> Any:
        if self.trains:
            self.batches.append(dict(inputs))
            self.layer_batches.append(dict(inputs))
            self.steps.append(trainer.state.global_step)
        return original(model, inputs, **options)


def in_probe() -> bool:
    """On a GPU the backward pass has a thread of its own, which the main one waits for."""
    is_main = threading.current_thread() is threading.main_thread()
    # A frame that held itself would keep its callers' tensors alive.
    main = None if is_main else sys._current_frames().get(threading.main_thread().ident or 0)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(main))
    return any(name.startswith("smartpad_plugin.probe") for name in modules)


def whole(weight: Any) -> torch.Tensor:
    if hasattr(weight, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().clone()
    return (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).detach()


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
