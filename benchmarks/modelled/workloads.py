"""The models and the data. This needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf
from random import Random
from typing import Any, Literal

Sample = dict[str, list[int]]

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B = _LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
LLAMA_1B = _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"tie_word_embeddings": True}
QWEN_7B = {"model_type": "qwen2", "vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18_944}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "num_hidden_layers": 28}
QWEN_9B = {"model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288}
QWEN_9B |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "num_hidden_layers": 32}
QWEN_9B |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
QWEN_9B |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}

PACK = 4096
_IDS, _EOS = range(10, 100_000), 2


@dataclass(frozen=True)
class Setup:
    """All train with checkpointing and AdamW, under bf16."""

    title: str
    shape: dict[str, Any]
    rank: int = 8
    """Of LoRA on all linear layers. 0 trains every weight."""
    bits: Literal[4, 16, 32] = 16
    """Of a weight. 4 is bitsandbytes' NF4."""
    batches: Literal["rows", "packs", "pairs"] = "rows"
    longest_sought: float = inf

    def one_sample(self, length: int, labelled: float = 0.25) -> "Workload":
        draw = partial(_pair if self.batches == "pairs" else _sample, length=length, labelled=int(labelled * length))
        return Workload(f"{length:,} tokens", self, 1, 1, draw, steps=2)


@dataclass(frozen=True)
class Workload:
    title: str
    setup: Setup
    micro_batch: int
    accumulation: int
    draw: Callable[[Random], Sample]
    steps: int = 6
    """The second half of them is timed."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Of smartpad."""

    def samples(self) -> list[Sample]:
        rng = Random(0)
        return [self.draw(rng) for _ in range(self.steps * self.micro_batch * self.accumulation)]


def _sample(rng: Random, length: int, labelled: int, start: list[int] | None = None) -> Sample:
    ids = [*(start or []), *rng.choices(_IDS, k=length - len(start or []) - 1), _EOS]
    return {"input_ids": ids, "labels": [-100] * (length - labelled) + ids[length - labelled :]}


def _pair(rng: Random, length: int, labelled: int) -> Sample:
    """The rejected answer is a quarter shorter."""
    sizes = {"prompt_ids": length - labelled, "chosen_ids": labelled, "rejected_ids": labelled * 3 // 4}
    return {name: rng.choices(_IDS, k=size) for name, size in sizes.items()}


def _short(rng: Random) -> Sample:
    length = min(int(rng.lognormvariate(5.1, 0.7)) + 8, 2048)
    return _sample(rng, length, length * 3 // 4)


def _chat_length(rng: Random) -> int:
    return min(int(rng.lognormvariate(6.2, 0.7)), 2048)


def _chat(rng: Random) -> Sample:
    length = _chat_length(rng)
    return _sample(rng, length, length * 2 // 3)


def _preference(rng: Random) -> Sample:
    length = _chat_length(rng)
    return _pair(rng, length, length // 2)


def _agent(rng: Random) -> Sample:
    return _sample(rng, rng.randrange(7500, 8500), 800, Random(0).sample(_IDS, 6000))


def _short_agent(rng: Random) -> Sample:
    """Of eight, a quarter of the tokens are distinct."""
    return _sample(rng, rng.randrange(1900, 2100), 200, Random(0).sample(_IDS, 1715))


def _answer_to_a_prompt(rng: Random) -> Sample:
    length = _chat_length(rng) // 2 + 8
    return _sample(rng, 1000 + length, length, Random(0).sample(_IDS, 1000))


def _reasoning(rng: Random) -> Sample:
    length = min(int(rng.lognormvariate(7.2, 0.6)), 8192)
    return _sample(rng, length, length * 9 // 10)


def _pack(rng: Random) -> Sample:
    """Full of short samples, of which the last is cut."""
    pack: Sample = {"input_ids": [], "labels": [], "position_ids": []}
    while len(pack["input_ids"]) < PACK:
        sample = _short(rng)
        for name, values in (sample | {"position_ids": list(range(len(sample["labels"])))}).items():
            pack[name] += values
    return {name: values[:PACK] for name, values in pack.items()}


SETUPS = {
    "lora": Setup("Llama-3.1-8B, LoRA", LLAMA_8B),
    "dpo": Setup("Llama-3.1-8B, LoRA, DPO", LLAMA_8B, batches="pairs"),
    "1b": Setup("Llama-3.2-1B, full tuning", LLAMA_1B, rank=0, bits=32),
    "lora-256": Setup("Llama-3.1-8B, LoRA of rank 256", LLAMA_8B, rank=256),
    "qlora": Setup("Llama-3.1-8B, QLoRA", LLAMA_8B, bits=4),
    "bf16": Setup("Llama-3.1-8B, full tuning in bf16", LLAMA_8B, rank=0),
    "1b-lora": Setup("Llama-3.2-1B, LoRA", LLAMA_1B),
    "1b-lora-256": Setup("Llama-3.2-1B, LoRA of rank 256", LLAMA_1B, rank=256),
    "1b-qlora": Setup("Llama-3.2-1B, QLoRA", LLAMA_1B, bits=4),
    "1b-dpo": Setup("Llama-3.2-1B, LoRA, DPO", LLAMA_1B, batches="pairs"),
    # Its recurrent layers loop over a sample in Python, which takes minutes for a long one.
    "qwen": Setup("Qwen3.5-9B without fla, LoRA", QWEN_9B, longest_sought=32_000),
}
WORKLOADS = {
    "short": Workload("like alpaca", SETUPS["lora"], 1, 8, _short),
    "chat": Workload("chats", SETUPS["lora"], 4, 4, _chat),
    "full": Workload("4,096 labelled tokens", SETUPS["lora"], 1, 4, partial(_sample, length=4096, labelled=4095)),
    "agents": Workload("8,000 tokens, 6,000 in common", SETUPS["lora"], 1, 8, _agent),
    "packed": Workload("packs of 4,096", Setup(SETUPS["lora"].title, LLAMA_8B, batches="packs"), 1, 4, _pack),
    "dpo": Workload("pairs of chats", SETUPS["dpo"], 1, 8, _preference),
    "1b": Workload("chats", SETUPS["1b"], 4, 4, _chat),
    "qwen": Workload("chats", SETUPS["qwen"], 2, 2, _chat),
    "system": Workload("a system prompt of 1,000 tokens", SETUPS["1b-lora"], 4, 4, _answer_to_a_prompt),
    "reasoning": Workload("long answers", Setup("Qwen2.5-7B, LoRA of rank 64", QWEN_7B, rank=64), 2, 4, _reasoning),
}
HYBRID_AGENTS = Workload("2,000 tokens, 1,715 in common", SETUPS["qwen"], 1, 8, _short_agent, steps=4)
