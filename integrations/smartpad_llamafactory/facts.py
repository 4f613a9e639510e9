"""Reads LLaMA-Factory's keys. Imports nothing from the host."""

import os
from collections.abc import Mapping
from math import lcm
from typing import Any

from smartpad_plugin.config.facts import Fp8, RunFacts, Sharding
from smartpad_plugin.config.model import read_shape
from smartpad_plugin.config.values import Keys

HOST = "llamafactory"

_DEFAULT_CUTOFF = 2048
_OTHER_HUBS = ("USE_MODELSCOPE_HUB", "USE_OPENMIND_HUB")


def read_facts(config: Mapping[str, Any]) -> RunFacts:
    keys = Keys(config)
    fp8, sharding = _fp8(keys), _sharding(keys)
    other_hub = any(os.environ.get(name, "").lower() in ("true", "y", "1") for name in _OTHER_HUBS)
    stage = (keys.text("stage") or "sft").lower()
    default_packing = "`packing`" if keys.flag("packing", default=stage == "pt") else None
    return RunFacts(
        host=HOST,
        stage=stage,
        fp8=fp8,
        sharding=sharding,
        training=keys.flag("do_train"),
        max_length=keys.count("cutoff_len") or _DEFAULT_CUTOFF,
        own_layout=keys.first_set("neat_packing", "packing", "shift_attn") or default_packing,
        compiled=keys.flag("torch_compile"),
        model=read_shape(
            keys.text("model_name_or_path"),
            revision=keys.text("model_revision"),
            cache_dir=keys.text("cache_dir"),
            download=not other_hub,
        ),
    )


def _fp8(keys: Keys) -> Fp8 | None:
    backend = keys.choice("fp8_backend", ("auto", "torchao", "te", "msamp"))
    if not keys.flag("fp8"):
        return None
    # The host takes `auto` for TorchAO, and has one recipe for each backend.
    return Fp8("torchao", "rowwise") if backend in ("auto", "torchao") else Fp8(backend, "delayed")


def _sharding(keys: Keys) -> Sharding:
    mode = keys.choice("sequence_parallel_mode", ("ulysses", "deepspeed-alst", "zigzag-ring", "llama3"))
    size = keys.count("sequence_parallel_size") or 1
    degree = keys.count("alst_ulysses_degree") or 1
    if mode in ("zigzag-ring", "llama3"):
        return Sharding(ring=size, balanced_ring=mode == "zigzag-ring")
    return Sharding(ulysses=lcm(size, degree))
