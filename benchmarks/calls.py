"""What removing the padding within each call gains in the real host: for a router's loss, KTO and GRPO.

Time is that of one thread, and the models have four layers. GRPO is Axolotl's alone.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from harness import data, models
from harness.hosts import HOST, Job

from .datasets import as_messages, conversations
from .report import print_table
from .runs import lora_job, on_random_weights
from .sharing import SHAPE, SYSTEM_PROMPT
from .turns import in_turns, ratio

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
ROUTED = {"llamafactory": {"moe_aux_loss_coef": 0.01}, "axolotl": {"model_config": {"output_router_logits": True}}}
ANSWERS, ANSWER = 8, 128


def train(job: Job) -> None:
    with on_random_weights():
        job.run(lambda _: None)


def jobs_in(folder: Path, source: Path) -> dict[str, Job]:
    chats = conversations(source, "alpaca")
    tokenizer = models.build_tokenizer([text for chat in chats for _, text in chat], SHAPE["vocab_size"])

    def job(name: str, rows: list[Any], experts: bool = False, **options: Any) -> Job:
        (folder / name).mkdir()
        made = lora_job(data.write(folder / name / "data.json", rows), tokenizer, SHAPE, 21)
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
    equal = [[("user", "a"), ("assistant", tokenizer.decode(tokenizer.encode(chats[0][1][1])[:20]) * 24)]] * 40
    jobs = {"router loss, alpaca": job("router", as_messages(chats), True, accumulation=2)}
    jobs["KTO"] = job("kto", rows, stage="kto", chat=False, max_length=1024)
    idle = job("equal", as_messages(equal), True, steps=201)  # A cost of 2% shows only over many steps.
    unshared = {"smartpad": {"share_prefixes": False, "skip_unlabelled": False}}
    jobs["router loss, nothing to save"] = replace(idle, keys=idle.keys | unshared)
    if HOST == "axolotl":
        ids = tokenizer.encode(" ".join(text for chat in chats[:200] for _, text in chat))
        prompts = [{"prompt": tokenizer.decode(ids[at * SYSTEM_PROMPT :][:SYSTEM_PROMPT])} for at in range(8)]
        trl = {"num_generations": ANSWERS, "max_completion_length": ANSWER, "reward_funcs": ["harness.data.reward"]}
        grpo = job("grpo", prompts, stage="grpo", chat=False, micro_batch=ANSWERS, steps=6)
        jobs["GRPO"] = replace(grpo, axolotl={"trl": trl | {"use_vllm": False}})
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="LLaMA-Factory's data folder")
    parser.add_argument("--only", default="", help="run the cases that have this in their name")
    args = parser.parse_args()
    table = []
    with tempfile.TemporaryDirectory() as name:
        for case, job in jobs_in(Path(name), args.data).items():
            if args.only not in case:
                continue
            sides = replace(job, stock=True, folder=job.folder / "stock"), job
            stock, ours = in_turns([partial(train, each) for each in sides], job.steps - 1)
            whole, update = map(ratio, stock.T, ours.T)
            table.append([case, job.report()["level"], job.steps - 1, update, whole])
            print(*table[-1], file=sys.stderr)
    print(f"{HOST} on one thread")
    print_table(["Case", "Level", "Rounds", "Update ÷ stock", "With generation"], table)


if __name__ == "__main__":
    main()
