"""What the planner needs to know of a live model. A measurement holds for one such state."""

from dataclasses import dataclass

import torch
from torch import nn

from ...config.dimensions import Dimensions, dimensions_of
from ...data.tokens import input_embedding
from ...device.memory import DeviceMemory
from ...families.decoders import has_fusable_norms
from ...models.saving.layers import Layers
from ...planning.info import RunInfo
from ...planning.strategy import Strategy
from ...private.of_torch import has_fused_rms_norm, local_shard
from ...protocols import Trainer
from ...step.costs import Costs, lora_of, rates_of
from ...step.ladder import Ladder, ladder_of


@dataclass(frozen=True)
class ModelState:
    trained: tuple[bool, ...]
    """For each weight."""
    kept_by_host: tuple[bool, ...]
    """For each layer."""
    ladder: Ladder
    costs: Costs
    gradient_bytes: int
    trained_numbers: int
    """On this rank."""
    is_plain: bool
    """Whether it is a decoder like Llama, for which the estimate of memory was made."""


class LiveModel:
    def __init__(self, trainer: Trainer, info: RunInfo, strategy: Strategy, device: DeviceMemory | None) -> None:
        self._trainer, self._info, self.strategy, self._device = trainer, info, strategy, device
        self.layers, self._weights = Layers(trainer.model), list(trainer.model.parameters())
        self._state: ModelState | None = None

    def state(self) -> ModelState:
        """It is cheap enough for every step."""
        trained, kept = tuple(weight.requires_grad for weight in self._weights), tuple(self.layers.kept_by_host())
        if self._state is None or (self._state.trained, self._state.kept_by_host) != (trained, kept):
            self._state = self._read(trained, kept)
        return self._state

    def _read(self, trained: tuple[bool, ...], kept_by_host: tuple[bool, ...]) -> ModelState:
        uses, model, dimensions = self.strategy.uses, self._info.models[0], dimensions_of(self._info.facts)
        offloads = uses("offload") and can_offload(self._device)
        ladder = ladder_of(len(self.layers), sum(kept_by_host), uses("keep"), uses("recompute"), uses("tile"), offloads)
        shards = [local_shard(weight) for weight in self._weights if weight.requires_grad]
        gradient_bytes = sum(shard.numel() * shard.itemsize for shard in shards)
        is_plain = dimensions is not None and dimensions.experts == 1 and model.known_mlps
        is_plain = is_plain and model.kind == "decoder" and not (model.recurrent or model.towers)
        costs = self._costs(dimensions or _guessed(self._trainer.model, len(self.layers)))
        return ModelState(trained, kept_by_host, ladder, costs, gradient_bytes, sum(map(torch.numel, shards)), is_plain)

    def _costs(self, dimensions: Dimensions) -> Costs:
        args, info = self._trainer.args, self._info
        largest = max(self._weights, key=lambda weight: getattr(weight, "ds_numel", weight.numel()))
        weight_bytes = largest.itemsize if largest.is_floating_point() else 1
        is_mixed = args.bf16 or args.fp16 or self._trainer.accelerator.mixed_precision != "no"
        activation_bytes = 2 if is_mixed else max(weight_bytes, 2)
        adapters = getattr(self._trainer.model, "peft_config", {}).values()
        fuses = self.strategy.uses("fuse") and is_mixed
        is_plain = not any(
            getattr(config, "use_dora", False) or not hasattr(config, "lora_alpha") for config in adapters
        )
        return Costs(
            dimensions,
            rates_of(args.device.type, self._device.capability if self._device else None, activation_bytes),
            activation_bytes,
            weight_bytes,
            lora=lora_of(fuses, is_plain, weight_bytes) if adapters else None,
            reference=len(info.models) > 1 or info.facts.stage in ("dpo", "ipo", "kto"),
            eager=info.models[0].attention == "eager",
            rank=max((getattr(config, "r", 0) for config in adapters), default=0),
            dropout=any(getattr(config, "lora_dropout", 0) for config in adapters),
            fused_norms=fuses and has_fused_rms_norm(args.device) and has_fusable_norms(info.facts.model.text),
            logit_bytes=info.facts.tuning.logit_bytes,
        )


def can_offload(device: DeviceMemory | None) -> bool:
    """A CPU's memory is the host's RAM."""
    return device is not None


def _guessed(model: nn.Module, layers: int) -> Dimensions:
    """For a config that does not name its sizes."""
    embedding = input_embedding(model)
    words, width = getattr(embedding, "num_embeddings", 1), getattr(embedding, "embedding_dim", 64)
    return Dimensions(max(layers, 1), width, words, width, width, 4 * width, experts=1, used_experts=1, head=64)
