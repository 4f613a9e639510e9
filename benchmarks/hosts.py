"""The real host with LoRA and checkpointing: stock, with its own packing, and with smartpad.

On a CUDA card the models have Llama's shapes and train in bf16. Without one, the same code runs on a tiny shape. The
weights are random, so nothing is downloaded. Each run has a process of its own, which leaves the card empty.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, PreTrainedModel

from harness import data
from harness.hosts import HOST, Job
from harness.models import build_tokenizer
from smartpad_plugin.planning.rounding import round_up

from .datasets import as_conversation, as_messages, load, tokenise
from .meter import Meter, peak_memory, tokens_per_second
from .report import output_to, print_table

GPU = torch.cuda.is_available()
_LLAMA = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "Llama-3.1-8B": {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "Llama-3.2-1B": {**_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "tiny": {"vocab_size": 4096, "num_attention_heads": 4, "hidden_size": 128, "intermediate_size": 384},
}
SHAPES["Llama-3.2-1B"]["tie_word_embeddings"] = True
SHAPES["tiny"]["num_hidden_layers"] = 2
STEPS = ("1x8", "2x4", "8x4")
# On alpaca, a tokenizer of this size that is trained on the data gives samples about as long as Llama's does.
TOKENIZER_SIZE = 8192
LIMIT = 2048
LOG = Path("outputs") / f"bench-{HOST}.log"


def with_random_weights(cls: Any, path: str, *args: Any, config: Any = None, **options: Any) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu"):
        return cls._from_config(
            config or AutoConfig.from_pretrained(path),
            dtype=torch.bfloat16 if GPU else torch.float32,
            attn_implementation=options.get("attn_implementation"),
        )


def measure(job: Job, warm_up: int) -> tuple[Meter, int]:
    """Also returns the peak memory in bytes: the card's, or on a CPU that of the tensors in a second, short run."""
    meter = Meter(warm_up=warm_up)
    with output_to(LOG), mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(with_random_weights)):
        job.run(meter.follow)
        if GPU:
            return meter, meter.card_peak
        with peak_memory() as peak:
            replace(job, steps=3).run()
    return meter, peak[0]


def variants(job: Job, tokens_per_sample: float) -> dict[str, Job]:
    """Packing gets a step's tokens in a single pass, which is the fastest that it can be."""
    stock, tokens = replace(job, stock=True), job.micro_batch * job.accumulation * tokens_per_sample
    rows = max(round(tokens / LIMIT), 1)
    packed = replace(
        stock,
        micro_batch=rows,
        accumulation=1,
        max_length=round_up(int(tokens / rows), 64),
        llamafactory={**job.llamafactory, "neat_packing": True},
        axolotl={**job.axolotl, "sample_packing": True},
    )
    return {"stock": stock, "packing": packed, "smartpad": job}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="LLaMA-Factory's data folder; without it the data is synthetic")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2] if GPU else ["tiny"])
    parser.add_argument("--steps", nargs="+", default=STEPS, help="each as MICRO-BATCHxACCUMULATION")
    parser.add_argument("--warm-up", type=int, default=6 if GPU else 1, help="steps before the timed ones")
    parser.add_argument("--timed", type=int, default=12, help="steps that are timed")
    args = parser.parse_args()
    rows = load(args.data, "alpaca") if args.data else data.instructions(999, scale=80)

    print(f"{HOST} on {torch.cuda.get_device_name() if GPU else 'a CPU, which says nothing about a card'}")
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as name:
            folder, chats = Path(name), [as_conversation(row) for row in rows]
            size = min(TOKENIZER_SIZE, SHAPES[shape]["vocab_size"])
            tokenizer = build_tokenizer((text for chat in chats for _, text in chat), size)
            tokenizer.save_pretrained(folder / "model")
            special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 8192}
            AutoConfig.for_model("llama", **SHAPES[shape], **special).save_pretrained(folder / "model")
            per_sample = mean(len(sample["input_ids"]) for sample in tokenise(tokenizer, chats))
            job = _job(folder, data.write(folder / "data.json", as_messages(chats)), args.warm_up + args.timed)
            table = [row for step in args.steps for row in _compare(job, step, per_sample, args.warm_up)]
        print(f"{shape}, {per_sample:.0f} tokens a sample")
        print_table(["Step", "Run", "Passes", "Tokens per step", "Real tokens/s", "Speed", "Peak memory"], table)


def _job(folder: Path, path: Path, steps: int) -> Job:
    options = {"chat": True, "lora": True, "checkpointing": True, "optimizer": "adamw_torch", "learning_rate": 1e-5}
    # On a card, Axolotl keeps the LoRA kernels that it turns on by default.
    kernels = {f"lora_{part}_kernel": None for part in ("mlp", "qkv", "o", "embedding")} if GPU else {}
    own = {
        "keys": {"bf16": GPU, "overwrite_output_dir": True},
        "llamafactory": {"use_cpu": not GPU},
        "axolotl": kernels,
    }
    return Job(folder / "model", path, folder, steps=steps, max_length=LIMIT, **options, **own)


def _compare(job: Job, step: str, tokens_per_sample: float, warm_up: int) -> list[list[str]]:
    size, accumulation = map(int, step.split("x"))
    results = {}
    for name, each in variants(replace(job, micro_batch=size, accumulation=accumulation), tokens_per_sample).items():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            results[name] = pool.submit(measure, each, warm_up).result()
    stock = tokens_per_second([results["stock"][0]])
    return [
        [
            step,
            name,
            f"{meter.passes_per_step:.1f}",
            f"{meter.real_tokens / (job.steps - warm_up):,.0f}",
            f"{tokens_per_second([meter]):,.0f}",
            f"{tokens_per_second([meter]) / stock:.2f}×",
            f"{peak / 2**30:.2f} GiB",
        ]
        for name, (meter, peak) in results.items()
    ]


if __name__ == "__main__":
    main()
