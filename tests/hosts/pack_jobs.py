"""Each of a host's ways to pack, and what stands in for a GPU in it."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from unittest import mock

import torch

from harness.flash import standing_in_for_flash, use_flash
from harness.hosts import HOST, Job

STREAM = {"sample_packing": True, "streaming_multipack_buffer_size": 20}
# A format's options, and whether its samples stay apart.
FORMATS = {
    "llamafactory": {
        "neat": ({"keys": {"neat_packing": True}}, True),
        "neat, eager": ({"keys": {"neat_packing": True, "flash_attn": "disabled"}}, True),
        "neat, flash": ({"keys": {"neat_packing": True}, "micro_batch": 1}, True),
        "plain": ({"keys": {"packing": True}}, False),
        "plain, flash": ({"keys": {"packing": True}}, False),
        "plain in one row, flash": ({"keys": {"packing": True}, "micro_batch": 1}, True),
        "blocks": ({"stage": "pt", "max_length": 56, "keys": {"smartpad": {"tokens_per_pass": 256}}}, False),
    },
    "axolotl": {
        "neat": ({"keys": {"sample_packing": True}}, True),
        "neat, eager": ({"keys": {"sample_packing": True, "attn_implementation": "eager"}}, True),
        "neat in rows": ({"keys": {"sample_packing": True, "multipack_real_batches": True}}, True),
        "neat, flash": ({"keys": {"sample_packing": True, "multipack_real_batches": False}}, True),
        "unpacked evaluation": ({"keys": {"sample_packing": True, "eval_sample_packing": False}}, True),
        "flattened, flash": ({"keys": {"batch_flattening": True}}, True),
        "stream": ({"keys": {**STREAM, "streaming": True}}, True),
        "pretraining": ({"stage": "stream", "keys": STREAM, "max_length": 64}, False),
        "pretraining, flash": ({"stage": "stream", "keys": STREAM, "max_length": 64}, True),
        "plain": (
            {
                "stage": "stream",
                "keys": {**STREAM, "pretrain_multipack_attn": False},
                "evaluate": False,  # The host's collator for these blocks cannot pad.
                "max_length": 64,
            },
            False,
        ),
    },
}[HOST]


@dataclass(frozen=True)
class Packing:
    """FlashAttention's kernels are stood in for, and the hosts are told that they have them."""

    job: Job
    flash: bool

    @classmethod
    def of(cls, make, name, on_inputs=False, keys=None, **options):
        own = FORMATS[name][0]
        keys = {**own.get("keys", {}), **(keys or {})}
        keys["train_on_prompt" if HOST == "llamafactory" else "train_on_inputs"] = on_inputs and "stage" not in own
        usual = {"steps": 20, "micro_batch": 2, "max_length": 192, "evaluate": True, "learning_rate": 0.02}
        job = make(**{**usual, **own, **options, "keys": keys})
        if HOST == "axolotl" and job.stage == "sft":  # Its Alpaca prompt alone would fill a pack.
            short = {
                "field_instruction": "instruction",
                "format": "{instruction}\n",
                "no_input_format": "{instruction}\n",
            }
            source = {"path": "json", "data_files": [str(job.data)]} if "streaming" in keys else {"path": str(job.data)}
            job = replace(job, axolotl={"datasets": [{**source, "type": short}], **job.axolotl})
            job = replace(job, max_length=job.max_length // 2)
        if "streaming_multipack_buffer_size" in keys and job.evaluate:  # The host cannot split a stream.
            held_out = {
                "path": str(job.data),
                "ds_type": "json",
                "split": "train",
                "type": "completion",
                "field": "text" if job.stage == "stream" else "output",
            }
            job = replace(job, axolotl={"val_set_size": 0, "test_datasets": [held_out], **job.axolotl})
        return cls(job, "flash" in name)

    def resumed(self, folder, step):
        keys = {**self.job.keys, "resume_from_checkpoint": str(self.job.folder / "out" / f"checkpoint-{step}")}
        return replace(self, job=replace(self.job, folder=folder, keys=keys))

    def run(self):
        if not self.flash:
            return self.job.run()
        with ExitStack() as stack:
            stack.enter_context(standing_in_for_flash())
            if HOST == "axolotl":
                stack.enter_context(
                    mock.patch("axolotl.utils.schemas.config.AxolotlInputConfig.attn_supports_packing", True)
                )
            return self.job.run(_with_flash)


def _with_flash(trainer):
    use_flash(trainer)
    for collator in filter(None, (trainer.data_collator, getattr(trainer, "eval_data_collator", None))):
        collator = getattr(collator, "fallback", None) or collator
        if hasattr(collator, "attn_implementation"):
            collator.attn_implementation = "flash_attention_2"
        if hasattr(collator, "emit_fa_varlen_kwargs"):
            collator.emit_fa_varlen_kwargs = True


def assert_laid_out(ours, report):
    """Each pass was one flat row, and the output layer got only its labels."""
    assert {len(batch["input_ids"]) for batch in ours.layer_batches} == {1}
    assert report["declined"] == {}
    assert all("labels" in batch for batch in ours.batches)
    labels = [int((batch["labels"][:, 1:] != -100).sum()) for batch in ours.batches]
    assert all(0 < found - own <= 16 for found, own in zip(ours.output_positions, labels, strict=True))


@contextmanager
def standing_in_for_fla():
    """Axolotl packs Qwen3.5 by patching it to call two kernels of fla, which need a GPU."""
    code = import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    host = import_module("axolotl.monkeypatch.models.qwen3_5.modeling")

    def apart(bounds, *states):
        lengths = [states[0].shape[1]] if bounds is None else bounds.diff().tolist()
        flat = states if bounds is None else [each.flatten(0, 1)[None] for each in states]
        return zip(*(each.split(lengths, 1) for each in flat), strict=True)

    def convolve(x, weight, bias, activation, cu_seqlens=None):
        padded = [torch.nn.functional.pad(part.mT, (weight.shape[-1] - 1, 0)) for (part,) in apart(cu_seqlens, x)]
        parts = [torch.conv1d(part, weight[:, None], bias, groups=len(weight)).mT for part in padded]
        return torch.nn.functional.silu(torch.cat(parts, 1)).view_as(x), None

    def delta_rule(query, key, value, g, beta, cu_seqlens, **_):
        parts = apart(cu_seqlens, query, key, value, g, beta)
        outputs = [code.torch_chunk_gated_delta_rule(*part, use_qk_l2norm_in_kernel=True)[0] for part in parts]
        return torch.cat(outputs, 1).view_as(value), None

    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple(host, fla_causal_conv1d=convolve, fla_chunk_gated_delta_rule=delta_rule)
        )
        stack.enter_context(mock.patch.object(host, "_init_fla_compiled_ops", return_value=False))
        for cls in (code.Qwen3_5DecoderLayer, code.Qwen3_5GatedDeltaNet):  # The host's patches would stay.
            stack.enter_context(mock.patch.object(cls, "forward", cls.forward))
        yield
