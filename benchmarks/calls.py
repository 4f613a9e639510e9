"""What removing the padding within each call gains in the real host: for a router's loss, KTO and GRPO.

Time is that of one thread, and the models have four layers. GRPO is Axolotl's alone.
"""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, TrainerCallback

from harness import data, models
from harness.hosts import HOST, Job
from smartpad_plugin.seams import around

from .datasets import as_messages, conversations
from .report import print_table
from .runs import lora_job, on_random_weights
from .sharing import SHAPE, SYSTEM_PROMPT

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
ROUTED = {"llamafactory": {"moe_aux_loss_coef": 0.01}, "axolotl": {"model_config": {"output_router_logits": True}}}
ANSWERS, ANSWER = 8, 128


class Clock(TrainerCallback):
    """Of the steps after the first, which holds the probe."""

    def __init__(self) -> None:
        self.seconds = self.generating = 0.0

    def follow(self, trainer: Any) -> None:
        def generate(original: Any, *args: Any, **kwargs: Any) -> Any:
            start, result = time.process_time(), original(*args, **kwargs)
            self.generating += (time.process_time() - start) * (trainer.state.global_step > 0)
            return result

        if hasattr(trainer, "_generate"):
            around(trainer, "_generate", generate)
            trainer.generation_config.use_cache = True  # Axolotl's model has it off, and would take minutes a step.
        trainer.add_callback(self)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = time.process_time()

    def on_step_end(self, args: Any, state: Any, *more: Any, **kwargs: Any) -> None:
        self.seconds += (time.process_time() - self._start) * (state.global_step > 1)


def timed(job: Job) -> tuple[float, float]:
    clock = Clock()
    with on_random_weights():
        job.run(clock.follow)
    return clock.seconds - clock.generating, clock.seconds


def jobs_in(folder: Path, source: Path) -> dict[str, Job]:
    chats = conversations(source, "alpaca")
    tokenizer = models.build_tokenizer([text for chat in chats for _, text in chat], SHAPE["vocab_size"])

    def job(name: str, rows: list[Any], experts: bool = False, **options: Any) -> Job:
        (folder / name).mkdir()
        made = lora_job(data.write(folder / name / "data.json", rows), tokenizer, SHAPE, 5)
        if experts:
            AutoConfig.for_model("mixtral", **SHAPE, **EXPERTS, pad_token_id=0).save_pretrained(made.model)
            options[str(HOST)] = getattr(made, str(HOST)) | ROUTED[str(HOST)]
        return replace(made, **{"lora": False, "checkpointing": False, "accumulation": 1, **options})

    rated = json.loads((source / "kto_en_demo.json").read_text(encoding="utf-8"))
    texts = (([turn["content"] for turn in row["messages"]], row["label"]) for row in rated)
    rows = [
        {"instruction": "\n".join(turns[:-1]), "input": "", "output": turns[-1], "label": label}
        for turns, label in texts
    ]
    equal = [
        [("user", "a"), ("assistant", tokenizer.decode(tokenizer.encode(text)[:20]) * 24)]
        for text in [chats[0][1][1]] * 40
    ]
    jobs = {"router loss, alpaca": job("router", as_messages(chats), True, accumulation=2)}
    jobs["KTO"] = job("kto", rows, stage="kto", chat=False, max_length=1024)
    jobs["router loss, nothing to save"] = job("equal", as_messages(equal), True, accumulation=2)
    unshared = {"smartpad": {"share_prefixes": False, "skip_unlabelled": False}}
    jobs["router loss, nothing to save"] = replace(
        nothing := jobs["router loss, nothing to save"], keys=nothing.keys | unshared
    )
    if HOST == "axolotl":
        ids = tokenizer.encode(" ".join(text for chat in chats[:200] for _, text in chat))
        prompts = [{"prompt": tokenizer.decode(ids[at * SYSTEM_PROMPT :][:SYSTEM_PROMPT])} for at in range(8)]
        trl = {"num_generations": ANSWERS, "max_completion_length": ANSWER, "reward_funcs": ["harness.data.reward"]}
        grpo = job("grpo", prompts, stage="grpo", chat=False, micro_batch=ANSWERS, steps=2)
        jobs["GRPO"] = replace(grpo, axolotl={"trl": trl | {"use_vllm": False}})
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="LLaMA-Factory's data folder")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="run the cases that have this in their name")
    args = parser.parse_args()
    torch.set_num_threads(1)
    table = []
    with tempfile.TemporaryDirectory() as name:
        for case, job in jobs_in(Path(name), args.data).items():
            if args.only not in case:
                continue
            rounds = [np.divide(timed(replace(job, stock=True)), timed(job)) for _ in range(args.rounds)]
            ratios = (f"{median(each):.2f}× ({min(each):.2f} to {max(each):.2f})" for each in np.transpose(rounds))
            table.append([case, job.report()["level"], *ratios])
            print(*table[-1], file=sys.stderr)
    print(f"{HOST} on one thread")
    print_table(["Case", "Level", "Update ÷ stock", "With generation"], table)


if __name__ == "__main__":
    main()
