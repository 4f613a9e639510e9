"""Wrong results and crashes of the stock host that smartpad fixes."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

from harness import data
from smartpad_plugin import ConfigError

EOS = 2


def test_with_eos_as_padding_pretraining_learns_to_stop(job, assets, tmp_path):
    model = shutil.copytree(assets.model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="<|im_end|>")
    tokenizer.save_pretrained(model)
    texts = data.write(tmp_path / "texts.json", [{"output": "amber, brook, cedar."}] * 64)
    options = {"model": model, "data": texts, "max_length": 32, "optimizer": "adamw_torch", "learning_rate": 0.01}

    def stops(stock):
        trained = job("pt", steps=25, accumulation=1, stock=stock, **options).run().trainer.model.eval()
        return EOS in trained.generate(**tokenizer("amber,", return_tensors="pt"), max_new_tokens=30, do_sample=False)

    assert stops(stock=False)
    assert not stops(stock=True)


def test_dpo_with_the_hosts_length_grouping_trains(job):
    options = {"keys": {"train_sampling_strategy": "group_by_length"}, "evaluate": True}
    with pytest.raises(ValueError, match="infer lengths"):
        job("dpo", stock=True, **options).run()
    assert len(job("dpo", **options).run().logged("loss")) == 3


@pytest.mark.parametrize("smartpad", [{}, {"packing": True}])
def test_plain_packing_keeps_its_attention_and_says_so(job, said, smartpad):
    ours = job(steps=1, micro_batch=2, keys={"packing": True, "smartpad": smartpad}).run()
    assert int((ours.batches[0]["position_ids"] == 0).sum()) > 4
    assert ours.batches[0]["input_ids"].shape[1] <= 2 * 512
    assert any("attend to each other" in line and "do not" not in line for line in said)


def test_padding_in_the_hosts_plain_packs_is_counted(job):
    run = job(steps=2, micro_batch=2, keys={"packing": True, "smartpad": {"batching": "host"}})
    ids = torch.cat([batch["input_ids"].ravel() for batch in run.run().batches])
    report = run.report()
    assert report["padding_tokens"] == int((ids == 0).sum()) > 0


def test_rows_that_the_host_has_packed_and_saved_are_refused(job, tmp_path):
    keys = {"neat_packing": True, "tokenized_path": str(tmp_path / "saved")}
    job(steps=1, keys=keys).run()
    with pytest.raises(ConfigError, match="packed already"):
        job(steps=1, keys={**keys, "smartpad": {"packing": True}}).run()
