"""Axolotl's Liger plugin with its real fused loss. Triton's interpreter stands in for the GPU."""

import pytest
from axolotl.integrations.base import PluginManager
from liger_kernel.ops import fused_linear_cross_entropy as fused
from transformers import LlamaForCausalLM

from harness.compare import assert_same_training
from harness.hosts import PLUGIN

LIGER = "axolotl.integrations.liger.LigerPlugin"


@pytest.mark.parametrize("lora", [False, True])
def test_the_fused_loss_gets_merged_passes_and_only_their_labelled_positions(job, monkeypatch, lora):
    read, forward = [], fused.fused_linear_cross_entropy_forward

    def counting(_input, **options):
        read.append(len(_input) if _input.requires_grad else 0)
        return forward(_input, **options)

    monkeypatch.setattr(fused, "fused_linear_cross_entropy_forward", counting)
    monkeypatch.setattr(LlamaForCausalLM, "forward", LlamaForCausalLM.forward)  # The plugin replaces it for good.

    def train(plugins):
        read.clear()
        monkeypatch.setattr(PluginManager.get_instance(), "plugins", {})
        keys = {"plugins": plugins, "liger_fused_linear_cross_entropy": True, "smartpad": {"tokens_per_pass": 4096}}
        return job(micro_batch=1, accumulation=2, steps=2, lora=lora, keys=keys, stock=PLUGIN not in plugins).run()

    stock, ours = train([LIGER]), train([LIGER, PLUGIN])
    assert len(ours.batches) == 2 < len(stock.batches)
    assert 0 < sum(read[-2:]) < ours.real_tokens / 2
    assert not ours.output_positions
    assert_same_training(ours, stock)
