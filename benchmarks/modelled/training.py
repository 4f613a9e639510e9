"""Trains one workload with the real Trainer, on tensors without values. The simulated GPU has to be running."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import datasets
import peft
import torch
import transformers
import trl
from axolotl.monkeypatch.attention import sdpa_varlen
from torch import Tensor

from harness.gpu import operators
from harness.gpu.clock import Clock, modelling
from harness.gpu.memory import with_capacity
from harness.models import build_tokenizer
from smartpad_plugin import attach
from smartpad_plugin.device.memory import DeviceMemory
from smartpad_plugin.estimate.memory import CONTEXT_BYTES
from smartpad_plugin.step.costs import H100
from smartpad_plugin.trainer.attach import attachment_of

from .figures import Figures
from .workloads import Sample, Setup, Workload


class _Mark(NamedTuple):
    seconds: float
    product_seconds: float
    python_seconds: float
    flops: float


class _NoKernels:
    def __getattr__(self, name: str) -> Any:
        return lambda *_: 0


class _Marks(transformers.TrainerCallback):
    def __init__(self, clock: Clock) -> None:
        self.clock, self.marks = clock, list[_Mark]()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        python_seconds = time.process_time() - operators.own_seconds
        self.marks.append(_Mark(self.clock.now(), self.clock.product_seconds, python_seconds, self.clock.flops))


def train(workload: Workload, gigabytes: int, stock: bool) -> Figures | None:
    """None if it runs out of memory."""
    samples, size = workload.samples(), workload.micro_batch * workload.accumulation
    with (
        with_capacity(gigabytes * 2**30 - CONTEXT_BYTES, without_values=True) as state,
        mock.patch.object(DeviceMemory, "capability", H100),
    ):
        assert not state.used, "an earlier run still holds memory"
        try:
            marks = _train(workload, samples, stock)
        except torch.OutOfMemoryError:
            return None
        half, statistics = workload.steps // 2, torch.cuda.memory_stats()
        timed = _Mark(*(end - start for start, end in zip(marks[half - 1], marks[-1], strict=True)))
        return Figures(
            tokens_per_second=sum(map(_tokens, samples[half * size :])) / timed.seconds,
            product_share=timed.product_seconds / timed.seconds,
            step_seconds=timed.seconds / (workload.steps - half),
            python_seconds=timed.python_seconds / (workload.steps - half),
            peak_reserved=state.most_used,
            least_free=state.capacity - state.most_used,
            step_retries=statistics["num_ooms"],
            allocator_retries=statistics["num_alloc_retries"],
            step_flops=timed.flops / (workload.steps - half),
        )


def _train(workload: Workload, samples: list[Sample], stock: bool) -> list[_Mark]:
    unmasked = workload.setup.batches == "packs"
    with tempfile.TemporaryDirectory() as folder, modelling() as clock, _varlen() if unmasked else nullcontext():
        trainer, callback = _trainer(workload, samples, folder), _Marks(clock)
        trainer.add_callback(callback)
        if not stock:
            attach(trainer, **workload.settings)
        trainer.train()
    assert stock or attachment_of(trainer).strategy.layout == "flatten"
    return callback.marks


def _trainer(workload: Workload, samples: list[Sample], folder: str) -> transformers.Trainer:
    arguments = {
        "per_device_train_batch_size": workload.micro_batch,
        "gradient_accumulation_steps": workload.accumulation,
        "max_steps": workload.steps,
        "bf16": True,
        "gradient_checkpointing": True,
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    model = _model(workload.setup)
    if workload.setup.batches != "pairs":
        args = transformers.TrainingArguments(folder, **arguments)
        args.packing = workload.setup.batches == "packs"  # TRL's key, by which smartpad expects packs.
        return transformers.Trainer(model, args, _collate, samples)
    config, pairs = trl.DPOConfig(folder, max_length=None, **arguments), datasets.Dataset.from_list(samples)
    with mock.patch.object(trl.DPOTrainer, "_prepare_dataset", lambda *_: pairs):  # They are ids already.
        return trl.DPOTrainer(model, args=config, train_dataset=pairs, processing_class=build_tokenizer(["a"]))


def _model(setup: Setup) -> Any:
    config = transformers.AutoConfig.for_model(**setup.shape, max_position_embeddings=2**20, pad_token_id=0)
    dtype = torch.float32 if setup.bits == 32 else torch.bfloat16
    with torch.device("meta" if setup.bits == 4 else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if setup.bits == 4:
        _quantise(model)
    if not setup.rank:
        return model
    adapters = {"r": setup.rank, "lora_alpha": 16, "target_modules": "all-linear"}
    with torch.device("cuda"):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **adapters))


def _quantise(model: Any) -> None:
    """With bitsandbytes' own layers, one at a time. They allocate as on a GPU, and their kernels are left out."""
    import bitsandbytes
    from bitsandbytes.backends.cuda import ops

    ops.lib = _NoKernels()
    for name, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            sizes = module.in_features, module.out_features
            layer = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
            weight = torch.empty_like(module.weight, device="cuda")
            layer.weight = bitsandbytes.nn.Params4bit(weight, False, quant_type="nf4", module=layer).cuda()
            model.model.set_submodule(name, layer)
        elif not any(module.children()):
            module.to_empty(device="cuda")
    model.lm_head.to_empty(device="meta" if model.config.tie_word_embeddings else "cuda")
    model.tie_weights()
    model.is_loaded_in_4bit = True
    torch.cuda.empty_cache()


def _collate(samples: list[Sample]) -> dict[str, Tensor]:
    rows = {name: [torch.tensor(sample[name]) for sample in samples] for name in samples[0]}
    if "position_ids" not in rows:
        rows["attention_mask"] = [torch.ones_like(row) for row in rows["labels"]]
    pad = torch.nn.utils.rnn.pad_sequence
    return {name: pad(own, batch_first=True, padding_value=-100 * (name == "labels")) for name, own in rows.items()}


def _tokens(sample: Sample) -> int:
    if "input_ids" in sample:
        return len(sample["input_ids"])
    return 2 * len(sample["prompt_ids"]) + len(sample["chosen_ids"]) + len(sample["rejected_ids"])


@contextmanager
def _varlen() -> Iterator[None]:
    """Axolotl's route for packs under SDPA, which has no dense mask."""
    sdpa_varlen.patch_sdpa_varlen()
    try:
        yield
    finally:
        sdpa_varlen.unpatch_sdpa_varlen()
