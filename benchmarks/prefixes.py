"""Shared prefixes in a hybrid, and `batching: group_by_prefix`, on model-written data. It uses one CPU thread."""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peft
import pyarrow
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from harness.conversations import agent_traces, reasoning, tokenised
from harness.families import on_reference_kernels
from harness.models import build_model
from smartpad_plugin import attach
from smartpad_plugin.data.lengths import first_rows
from smartpad_plugin.data.prefix_groups import PrefixGroups
from smartpad_plugin.patching import around
from smartpad_plugin.samples.trie import build_trie

from .modelled.jobs import train_apart
from .modelled.workloads import HYBRID_AGENTS
from .report import output_to, print_table
from .runs import LOG
from .turns import in_turns, ratio

SMOLLM = "outputs/sources/SmolLM2-135M"
# Qwen3.5-9B with an eighth of its width, heads and layers. The heads keep their size, so the recurrence weighs more.
QWEN = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "head_dim": 256}
QWEN |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.02}
WORDS = 248_320 // 8 // 8
PARTS = ["hybrid", "modelled", "grouping", "counting", "finding"]
STEP, ROUNDS, REASONING = 8, 5, 160
_ON_CPU = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda *shapes, **_: sdpa_backward_flop_count(*shapes[:4])
    ),
}

Samples = list[dict[str, list[int]]]


def trainer_of(model: Any, samples: Samples, folder: Path, **options: Any) -> Trainer:
    usual = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": STEP, "gradient_checkpointing": True}
    usual |= {"use_cpu": True, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(SMOLLM, pad_token="<|endoftext|>"))
    return Trainer(model, TrainingArguments(str(folder), **usual, **options), collator, samples)


def in_few_words(samples: Samples) -> Samples:
    return [{name: [id_ % WORDS if id_ > 0 else id_ for id_ in ids] for name, ids in row.items()} for row in samples]


def distinct_share(samples: Samples, step: int) -> float:
    rows = [np.array(sample["input_ids"]) for sample in samples]
    return 1 - sum(build_trie(rows[at : at + step]).saved for at in range(0, len(rows), step)) / sum(map(len, rows))


def train_hybrid(samples: Samples, shares: bool | str, folder: Path, counts: bool = False) -> int:
    """With `counts`, it returns the multiplications of its second step."""
    model = build_model("qwen3_5_text", WORDS, **QWEN)
    trainer = trainer_of(
        model, samples, folder, max_steps=2 if counts else 1 + ROUNDS, train_sampling_strategy="sequential"
    )
    attach(trainer, share_prefixes=shares, memory_limit="4GB")
    found = []

    def counting(original: Any, *args: Any, **kwargs: Any) -> Any:
        with FlopCounterMode(display=False, custom_mapping=_ON_CPU) as counter:
            loss = original(*args, **kwargs)
        found.append(counter.get_total_flops())
        return loss

    if counts:
        around(trainer, "training_step", counting)
    with on_reference_kernels():
        trainer.train()
    return found[-1] if found else 0


def time_hybrid(tokenizer: Any, folder: Path) -> None:
    traces = in_few_words(tokenised(agent_traces(STEP * (1 + ROUNDS), tools=12), tokenizer))
    apart = [{**row, "input_ids": [3 + at, *row["input_ids"][1:]]} for at, row in enumerate(traces)]
    rows = []
    for name, samples in {"Agent traces": traces, "The same, with no common start": apart}.items():
        sides = [partial(train_hybrid, samples, shares, folder) for shares in (False, "auto")]
        with output_to(LOG):
            without, ours = (side(counts=True) for side in sides)
        seconds = in_turns(sides, ROUNDS)[..., 0]
        rows.append([name, f"{distinct_share(samples, STEP):.0%}", f"{without / ours:.2f}×", ratio(*seconds)])
    print_table(["Qwen3.5", "Distinct tokens", "Gain in multiplications", "In CPU time"], rows)


def model_hybrid() -> None:
    """On the simulated GPU, at full size."""
    sides = (replace(HYBRID_AGENTS, settings={"share_prefixes": shares}) for shares in (False, "auto"))
    without, ours = (train_apart(side, 80, stock=False) for side in sides)
    assert without and ours
    gains = without.step_flops / ours.step_flops, ours.tokens_per_second / without.tokens_per_second
    print(f"{HYBRID_AGENTS.setup.title}: {gains[0]:.2f}× in multiplications, and {gains[1]:.2f}× in modelled time.")


def train_epoch(samples: Samples, held_out: Samples, batching: str, folder: Path) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    trainer = trainer_of(model, samples, folder / batching, num_train_epochs=1, learning_rate=1e-3)
    attach(trainer, batching=batching, memory_limit="8GB")
    trainer.train()
    (folder / batching / "loss").write_text(str(trainer.evaluate(held_out)["eval_loss"]))


def time_grouping(tokenizer: Any, folder: Path) -> None:
    samples, held_out = (tokenised(reasoning(count, seed), tokenizer) for count, seed in ((REASONING, 0), (24, 1)))
    names, repeated = ("auto", "group_by_prefix"), 1 - distinct_share(samples, len(samples))
    seconds = in_turns([partial(train_epoch, samples, held_out, name, folder) for name in names], REASONING // STEP - 1)
    rows = []
    for name in names:
        report, loss = (json.loads((folder / name / file).read_text()) for file in ("smartpad_report.json", "loss"))
        shared = report["shared_tokens"] / report["real_tokens"]
        rows.append([name, f"{shared:.1%}", f"{shared / repeated:.0%}", f"{loss:.4f}"])
    print(f"{repeated:.1%} of the set's tokens repeat. Grouped, it trains {ratio(*seconds[..., 0])} as fast.")
    print_table(["`batching`", "Shared tokens", "Of those that repeat", "Evaluation loss"], rows)


def count_grouping(tokenizer: Any, folder: Path) -> None:
    """A larger set, with a tiny model."""
    samples = in_few_words(tokenised(reasoning(10 * REASONING), tokenizer))
    trainer = trainer_of(build_model(vocab_size=WORDS, num_hidden_layers=1), samples, folder, num_train_epochs=1)
    with output_to(LOG):
        attach(trainer, batching="group_by_prefix", memory_limit="8GB")
        trainer.train()
    report = json.loads((folder / "smartpad_report.json").read_text())
    share = report["shared_tokens"] / report["real_tokens"] / (1 - distinct_share(samples, len(samples)))
    print(f"Of what repeats in {len(samples):,} samples, {share:.1%} is shared.")


def time_finding(count: int = 10**6, length: int = 256) -> None:
    ids = np.random.default_rng(0).integers(50_000, size=(count, length), dtype=np.int32)
    ids[:, : length // 2] = ids[::4, : length // 2].repeat(4, axis=0)
    column = pyarrow.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * length, ids.ravel())
    data = datasets.Dataset(pyarrow.table({"input_ids": column}), fingerprint="benchmark")
    start = time.process_time()
    groups = PrefixGroups.of(first_rows(data, None))
    found = time.process_time()
    groups.order(32, seed=0)
    ordered = time.process_time()
    for _ in data.iter(1000):
        pass
    print(
        f"For {count:,} samples of {length} tokens, finding the groups takes {found - start:.1f} s, and an "
        f"epoch's order {ordered - found:.1f} s. Reading them takes {time.process_time() - ordered:.1f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parts: Sequence[str] = parser.parse_args().parts
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    with tempfile.TemporaryDirectory() as folder:
        if "hybrid" in parts:
            time_hybrid(tokenizer, Path(folder))
        if "grouping" in parts:
            time_grouping(tokenizer, Path(folder))
        if "counting" in parts:
            count_grouping(tokenizer, Path(folder))
    if "modelled" in parts:
        model_hybrid()
    if "finding" in parts:
        time_finding()


if __name__ == "__main__":
    main()
