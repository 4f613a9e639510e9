"""The operators and bytes of one step at Llama-3.2-1B's shape, with smartpad over stock. It needs no card.

The real Trainer runs the step, with checkpointing and without the optimizer's update. Attention takes the route of a
card without the variable-length kernel, which has the more operators, and the budget does not grow.
"""

import argparse
import tempfile
from dataclasses import dataclass
from itertools import product
from types import MethodType
from typing import Any
from unittest import mock

import numpy as np
import peft
import torch
from accelerate.utils import convert_outputs_to_fp32
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from harness.models import build_tokenizer
from smartpad_plugin import attach
from smartpad_plugin.seams import around
from smartpad_plugin.trainer.attach import attachment_of
from smartpad_plugin.verify.ranks import Ranks

from .report import output_to, print_table
from .runs import LOG, SHAPES
from .traffic import Traffic

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
STEPS = [(1, 8), (4, 2), (32, 1)]


@dataclass(frozen=True)
class Case:
    attention: str
    lora: bool
    dtype: torch.dtype
    lengths: list[int]
    micro_batch: int
    accumulation: int

    def ratios(self) -> tuple[float, float]:
        stock, ours = self._count(active=False), self._count(active=True)
        return ours.operators / stock.operators, ours.bytes / stock.bytes

    def _count(self, active: bool) -> Traffic:
        """Every token has a label, which leaves the output layer nothing to skip."""
        rng, traffic = np.random.default_rng(0), Traffic()
        rows = [rng.integers(3, 2048, each).tolist() for each in self.lengths[: self.micro_batch * self.accumulation]]
        step = {"per_device_train_batch_size": self.micro_batch, "gradient_accumulation_steps": self.accumulation}
        step |= {"max_steps": 1, "gradient_checkpointing": True, "optim": "sgd", "use_cpu": True}

        def counting(original: Any, *args: Any, **kwargs: Any) -> Any:
            with traffic:
                return original(*args, **kwargs)

        with tempfile.TemporaryDirectory() as folder, output_to(LOG):
            trainer = Trainer(
                self._model(),
                TrainingArguments(folder, **step, save_strategy="no", report_to="none"),
                DataCollatorForSeq2Seq(build_tokenizer(["a"]), pad_to_multiple_of=8),
                [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in rows],
            )
            if active:
                attach(trainer)
            trainer.accelerator.clip_grad_norm_ = lambda *_: torch.zeros(())
            around(trainer, "training_step", counting)
            # The probe needs values. It accepts this model, as the tests show on a narrower one.
            with (
                mock.patch.object(Ranks, "agreed", lambda *_: None),
                mock.patch("smartpad_plugin.models.attention.takes_grouped_keys", lambda _: False),
                mock.patch.object(torch.optim.SGD, "step", lambda *_: None),
            ):
                trainer.train()
        decision = active and attachment_of(trainer).decision
        assert not active or (decision.layout == "flatten" and decision.merges and decision.skips_unlabelled)
        return traffic

    def _model(self) -> Any:
        """As in LLaMA-Factory: what trains is in float32, the rest in 16 bits, and `forward` runs under autocast."""
        config = AutoConfig.for_model("llama", **SHAPES["Llama-3.2-1B"], use_cache=False)
        with torch.device("meta"):
            dtype = self.dtype if self.lora else torch.float32
            model = AutoModelForCausalLM.from_config(config, attn_implementation=self.attention, dtype=dtype)
        model.to_empty(device="cpu").tie_weights()
        if self.lora:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        forward = convert_outputs_to_fp32(torch.autocast("cpu", self.dtype)(type(model).forward))
        model.forward = MethodType(forward, model)
        return model


def short_lengths() -> list[int]:
    """They resemble alpaca's."""
    return (20 + np.random.default_rng(0).gamma(1.6, 130, 32).astype(int)).tolist()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    lengths, rows = {"short": short_lengths(), "equal (250)": [250] * 32}, []
    for attention, lora, precision, name in product(("sdpa", "eager"), (True, False), DTYPES, lengths):
        found = (Case(attention, lora, DTYPES[precision], lengths[name], *step).ratios() for step in STEPS)
        rows.append([attention, "LoRA" if lora else "full", precision, name, *(f"{a:.2f}, {b:.2f}" for a, b in found)])
    print("Operators and bytes, with smartpad over stock")
    print_table(["Attention", "Tuning", "Precision", "Lengths", *(f"{a} × {b}" for a, b in STEPS)], rows)


if __name__ == "__main__":
    main()
