"""What `share_prefixes` gains in the host of this environment, and what it costs where there is little to share.

On a CUDA GPU the model has the shape of Llama-3.2-1B, and trains in bf16 with LoRA and checkpointing.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness import data, models
from harness.hosts import HOST, ONE_EPOCH, Job
from smartpad_plugin.samples.trie import build_trie

from . import speed
from .datasets import SETS, Conversation, as_conversation, as_messages, conversations, preference_pairs
from .meter import Meter, tokens_per_second
from .report import print_table
from .runs import GPU, SHAPES, TOKENIZER_SIZE, lora_job, measure, measure_apart, without_passes

# The output layer has a fifth to a quarter of the weights in both.
SHAPE = SHAPES["Llama-3.2-1B"] if GPU else {**speed.SHAPE, "vocab_size": 4096}
SYSTEM_PROMPT = 1000
CASES = {"dpo": (1, 8), "system-prompt": (8, 2), "alpaca": (4, 4), "glaive": (1, 8)}


def with_system_prompt(chats: list[Conversation], tokenizer: Any) -> list[Conversation]:
    """The prompt is the text of the set's last samples."""
    ids = tokenizer.encode(" ".join(text for chat in chats[-20:] for _, text in chat))[:SYSTEM_PROMPT]
    return [[("system", tokenizer.decode(ids)), *chat] for chat in chats]


def distinct_share(meter: Meter) -> float:
    """Of the real tokens, within each step."""
    return 1 - sum(build_trie(rows).saved for rows in meter.rows) / meter.real_tokens


def count_epoch(job: Job) -> list[str]:
    """Lays out every step of an epoch as training would, without the passes through the model."""
    job = replace(job, keys={**job.keys, **ONE_EPOCH[str(HOST)]})
    with without_passes(lambda trainer, *_: torch.zeros((), device=trainer.args.device)):
        meter, _ = measure(job, warm_up=0, memory=False)
    report = json.loads((job.folder / "out" / "smartpad_report.json").read_text())
    return [f"{1 - report['shared_tokens'] / report['real_tokens']:.1%}", f"{distinct_share(meter):.1%}"]


def time_steps(job: Job, rounds: int, warm_up: int) -> list[str]:
    unshared = replace(job, keys={**job.keys, "smartpad": {"share_prefixes": False}})
    run = measure_apart if GPU else measure
    jobs = replace(job, stock=True), unshared, job
    runs = [[run(each, warm_up, memory=not turn) for each in jobs] for turn in range(rounds)]
    stock, without, ours = (tokens_per_second([meter for meter, _ in each]) for each in zip(*runs, strict=True))
    (drawn, stock_peak), (_, peak_without), (_, peak) = runs[0]
    limit = drawn.positions / drawn.real_tokens / distinct_share(drawn)
    return [f"{each:.2f}×" for each in (ours / stock, limit, ours / without, peak / stock_peak, peak / peak_without)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="LLaMA-Factory's data folder; without it the data is synthetic")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--warm-up", type=int, default=6 if GPU else 1, help="steps before the timed ones")
    parser.add_argument("--timed", type=int, default=12 if GPU else 4, help="steps that are timed")
    args = parser.parse_args()
    if args.data:
        pairs, chats = preference_pairs(args.data), {name: conversations(args.data, name) for name in SETS}
    else:
        pairs = data.preferences(300, scale=80)
        chats = {"alpaca": [as_conversation(row) for row in data.instructions(999, scale=80)]}
    texts = [text for each in chats.values() for chat in each for _, text in chat]
    texts += [text for row in pairs for text in row.values()]
    tokenizer = models.build_tokenizer(texts, min(TOKENIZER_SIZE, SHAPE["vocab_size"]))
    chats["system-prompt"] = with_system_prompt(chats["alpaca"], tokenizer)
    sets = {"dpo": pairs} | {case: as_messages(each) for case, each in chats.items()}

    with tempfile.TemporaryDirectory() as name:
        jobs = {}
        for case in filter(sets.get, args.cases):
            (Path(name) / case).mkdir()
            path, (size, accumulation) = data.write(Path(name) / case / "data.json", sets[case]), CASES[case]
            job = replace(lora_job(path, tokenizer, SHAPE, args.warm_up + args.timed), lora=GPU, checkpointing=GPU)
            job = replace(job, stage="dpo", chat=False) if case == "dpo" else job
            jobs[f"{case}, {size} × {accumulation}"] = replace(job, micro_batch=size, accumulation=accumulation)
        # Counting comes last, because it leaves this process holding memory on the GPU.
        timed = {case: time_steps(job, args.rounds, args.warm_up) for case, job in jobs.items()}
        table = [[case, *count_epoch(job), *timed[case]] for case, job in jobs.items()]
    print(f"{HOST} on {torch.cuda.get_device_name() if GPU else 'a CPU'}")
    speeds = ["Speed ÷ stock", "Limit", "÷ no sharing"]
    print_table(["Case", "Tokens computed", "Limit", *speeds, "Memory ÷ stock", "÷ no sharing"], table)


if __name__ == "__main__":
    main()
