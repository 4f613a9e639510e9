"""Measured runs of the real host, on models with random weights, so that nothing is downloaded."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, PreTrainedModel, Trainer

from harness.hosts import HOST, Job
from smartpad_plugin import origins

from .meter import Meter, peak_memory
from .report import output_to

GPU = torch.cuda.is_available()
_LLAMA = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "Llama-3.1-8B": {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "Llama-3.2-1B": {**_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "tiny": {"vocab_size": 4096, "num_attention_heads": 4, "hidden_size": 128, "intermediate_size": 384},
}
SHAPES["Llama-3.2-1B"]["tie_word_embeddings"] = True
SHAPES["tiny"]["num_hidden_layers"] = 2
# On alpaca, a tokenizer of this size that is trained on the data gives samples about as long as Llama's does.
TOKENIZER_SIZE = 8192
LIMIT = 2048
LOG = Path("outputs") / f"bench-{HOST}.log"


def _with_random_weights(cls: Any, path: str, *args: Any, config: Any = None, **options: Any) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu"):
        return cls._from_config(
            config or AutoConfig.from_pretrained(path),
            dtype=torch.bfloat16 if GPU else torch.float32,
            attn_implementation=options.get("attn_implementation"),
        )


@contextmanager
def on_random_weights() -> Iterator[None]:
    with output_to(LOG), mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(_with_random_weights)):
        yield


@contextmanager
def without_passes(step: Callable[..., torch.Tensor]) -> Iterator[None]:
    """`step` takes the place of the trainer's own `training_step`, and smartpad takes it for known code."""
    known = origins.KNOWN | {"benchmarks", "__main__"}
    with mock.patch.object(Trainer, "training_step", step), mock.patch.object(origins, "KNOWN", known):
        yield


def measure(job: Job, warm_up: int, memory: bool = True) -> tuple[Meter, int]:
    """Also returns the peak memory in bytes: the GPU's, or on a CPU that of the tensors in a second, short run."""
    meter = Meter(warm_up=warm_up)
    with on_random_weights():
        job.run(meter.follow)
        if GPU or not memory:
            return meter, meter.gpu_peak
        with peak_memory() as peak:
            replace(job, steps=3).run()
    return meter, peak[0]


def measure_apart(job: Job, warm_up: int, memory: bool = True) -> tuple[Meter, int]:
    """In a process of its own, which leaves the GPU empty."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, job, warm_up, memory).result()


def lora_job(path: Path, tokenizer: Any, shape: dict[str, Any], steps: int) -> Job:
    """For the chats in `path`. The tokenizer and the model's config are saved beside them."""
    model = path.with_name("model")
    tokenizer.save_pretrained(model)
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 8192}
    AutoConfig.for_model("llama", **shape, **special, architectures=["LlamaForCausalLM"]).save_pretrained(model)
    options = {"chat": True, "lora": True, "checkpointing": True, "optimizer": "adamw_torch", "learning_rate": 1e-5}
    # On a GPU, Axolotl keeps the LoRA kernels that it turns on by default.
    kernels = {f"lora_{part}_kernel": None for part in ("mlp", "qkv", "o", "embedding")} if GPU else {}
    own = {
        "keys": {"bf16": GPU, "overwrite_output_dir": True},
        "llamafactory": {"use_cpu": not GPU},
        "axolotl": kernels,
    }
    return Job(model, path, path.parent, steps=steps, max_length=LIMIT, **options, **own)
