"""The longest sample that `smartpad plan` gives, against what the real host trains on the simulated GPU.

The model is a small one, on a GPU of 8 GB. `make bench-modelled` does the same at full size.
"""

import gc
import os
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness import data
from harness.gpu.memory import with_capacity
from harness.hosts import HOST
from harness.models import save_model
from smartpad_plugin.cli.plan import planned
from smartpad_plugin.config.files import load_config
from smartpad_plugin.estimate.memory import CONTEXT_BYTES
from smartpad_plugin.plugins import create_manager

pytestmark = pytest.mark.simulated

GPU = 8 * 2**30
SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 2, "num_attention_heads": 8}
SHAPE |= {"num_key_value_heads": 2, "max_position_embeddings": 2**20, "vocab_size": 128_256}
SHAPE |= {"tie_word_embeddings": True}
OWN = {
    "llamafactory": {"use_cpu": False},
    "axolotl": {"excess_length_strategy": "truncate", "dataset_prepared_path": None},
}[HOST]
CASES = {"lora": {"lora": True}, "dpo": {"lora": True, "stage": "dpo"}, "full": {"keys": {"pure_bf16": True}}}
CASES |= {"rm": {"lora": True, "stage": "rm"}} if HOST == "llamafactory" else {}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), data.instructions(8), **SHAPE)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def trains(job, length, folder):
    """Each of these letters is a token, and the two answers of a pair begin otherwise."""
    row = {"instruction": "", "input": "", "system": "", "output": "Q" * length}
    row |= {"chosen": "Q" * (length - 40), "rejected": "Z" * (length - 40)}
    rows = data.write(folder / f"{length}.json", [row] * 2)
    job = replace(job, data=rows, max_length=length, folder=folder / str(length))
    gc.unfreeze()
    with with_capacity(GPU, without_values=True) as state:
        state.capacity = state.used + GPU - CONTEXT_BYTES  # A host keeps some of its last run's tensors.
        try:
            return job.run().trainer.state.global_step == 2
        except torch.OutOfMemoryError:
            return False


@pytest.mark.parametrize("stock", [True, False], ids=["stock", "smartpad"])
@pytest.mark.parametrize("name", CASES if os.environ.get("SMARTPAD_SWEEP") else ["lora"])
def test_it_trains_and_a_much_longer_one_does_not(job, model, tmp_path, name, stock):
    options = {"model": model, "micro_batch": 1, "accumulation": 1, "steps": 2, "checkpointing": True, HOST: OWN}
    made = job(**options, optimizer="adamw_torch_fused", **CASES[name])
    made = replace(made, keys={"bf16": True, **made.keys})
    (row,) = planned(create_manager(), load_config(made.write_config()), {}, gpus=[GPU])["gpus"]
    longest, made = row["stock_longest" if stock else "longest"], replace(made, stock=stock)
    assert trains(made, longest, tmp_path)
    # The plan allows for a block of stock's logits that only some lengths lose, which is a third more.
    assert not trains(made, int((1.35 if stock else 1.25) * longest), tmp_path)
