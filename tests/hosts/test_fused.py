"""The fused operators in the real host. A CPU has no kernel for RMSNorm, so `rms_norm`'s composite stands in."""

import pytest

from harness.compare import assert_same_training
from harness.fused import distance
from harness.hosts import HOST
from harness.ranks import ROOT, run_on_ranks
from tests.hosts.rank_jobs import Fsdp2, Fused

REENTRANT = {"axolotl": {"gradient_checkpointing_kwargs": {"use_reentrant": True}}}
CASES = {
    "sft": {},
    "sft with LoRA": {"lora": True},
    "dpo": {"stage": "dpo"},
    "dpo with LoRA": {"stage": "dpo", "lora": True},
}
if HOST == "axolotl":
    CASES["qlora"] = {"lora": True, "axolotl": {"adapter": "qlora", "load_in_4bit": True, **REENTRANT["axolotl"]}}
WRAPPERS = ["ddp", "fsdp2", "zero3"]


@pytest.mark.parametrize("name", CASES)
def test_in_float32_the_training_is_the_stock_hosts(job, name):
    options = {"steps": 2, "checkpointing": True, "learning_rate": 0.005, **REENTRANT, **CASES[name]}
    ours, counts, _ = Fused(job(**options)).run()
    assert counts["norms"]
    assert bool(counts["checkpoints"]) != options.get("lora", False)
    assert_same_training(ours, job(stock=True, **options).run())


@pytest.fixture(scope="module")
def on_ranks(job, tmp_path_factory):
    """One step of plain SGD, so that the weights' change is the gradient."""
    jobs = {}
    for wrapper in WRAPPERS:  # ZeRO-3 comes last, because Axolotl's process stays set up for it.
        for name in ("ours", "stock", "exact"):
            keys = {"ddp_backend": "gloo", "max_grad_norm": 1e9}
            keys |= {"deepspeed": str(ROOT / "configs" / "deepspeed" / "zero3.json")} if wrapper == "zero3" else {}
            options = {"steps": 1, "lora": True, "checkpointing": True, "stock": name != "ours", "keys": keys}
            made = job(**options, **REENTRANT)
            jobs[wrapper, name] = Fused(Fsdp2(made) if wrapper == "fsdp2" else made, autocast=name != "exact")
    return run_on_ranks(jobs, tmp_path_factory.mktemp(f"{HOST}-fused"))


@pytest.mark.slow
@pytest.mark.only_llamafactory
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_in_bf16_on_two_ranks_the_gradient_is_as_near_to_float32s_as_stocks(on_ranks, wrapper):
    for rank in range(2):
        (_, counts, ours), (*_, stock), (*_, exact) = (
            on_ranks[wrapper, name][rank] for name in ("ours", "stock", "exact")
        )
        assert counts.keys() == ({"cast", "norms"} if wrapper == "zero3" else {"products", "norms", "checkpoints"})
        assert 0 < distance(ours, exact) <= 1.2 * distance(stock, exact) < 0.1
