"""DeepSpeed's real Ulysses attention and loader on two gloo ranks, fed by smartpad's collator."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from harness.fp8 import cuda_shape_rule, to_float8
from harness.models import build_model
from smartpad_plugin import attach

ROWS = 3
# The last batch is short. Under gloo both ranks' batches must be equally long, so both read the same samples.
LENGTHS = (37, 9, 20, 5, 14, 11, 41)
DEGREE_2 = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_SP_SIZE": "2"}


@dataclass
class Ulysses:
    """`run` returns the multiple and the largest difference from the unsharded logits, or the error's text."""

    tokenizer: Path
    fp8: bool = False
    multiple: int | str = "auto"

    def run(self):
        model = build_model()
        if self.fp8:
            to_float8(model, "rowwise")  # Its scales are per token, so sharding does not change them.
        samples = [{"input_ids": list(range(3, 3 + n)), "labels": list(range(3, 3 + n))} for n in LENGTHS]
        tokenizer = AutoTokenizer.from_pretrained(self.tokenizer, padding_side="left")
        arguments = TrainingArguments("out", per_device_train_batch_size=ROWS, use_cpu=True, report_to="none")
        trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), samples)
        with mock.patch.dict(os.environ, DEGREE_2):
            plan = attach(trainer, pad_to_multiple_of=self.multiple, head_alignment=False)
        with torch.no_grad():
            whole = {n: model(torch.arange(3, 3 + n)[None]).logits[0] for n in LENGTHS}
        loader = torch.utils.data.DataLoader(samples, ROWS, collate_fn=trainer.data_collator)
        try:
            with ExitStack() as stack:
                stack.enter_context(cuda_shape_rule())
                differences = [_difference(model, shard, whole) for shard in _shards(stack, model, loader)]
        except RuntimeError as error:
            return str(error)
        return plan.pad_to_multiple_of, len(differences), max(differences)


def _shards(stack, model, loader):
    from deepspeed import comm
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as groups
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter

    comm.init_distributed("gloo")
    # Some versions gather a scalar into tensors of one element, which NCCL accepts and gloo does not.
    gather = comm.all_gather
    stack.enter_context(
        mock.patch.object(comm, "all_gather", lambda parts, own, **group: gather(parts, torch.atleast_1d(own), **group))
    )
    # Registering replaces every attention function of the process, and makes groups only once.
    stack.enter_context(mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping))
    stack.enter_context(mock.patch.multiple(groups, _SEQUENCE_PARALLEL_GROUP=None, _SEQUENCE_DATA_PARALLEL_GROUP=None))
    UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, micro_batch_size=ROWS)
    return UlyssesSPDataLoaderAdapter(loader, dist.get_rank(), groups.get_sequence_parallel_group(), 2, "cpu")


def _difference(model, shard, whole):
    logits = model(input_ids=shard["input_ids"], position_ids=shard["position_ids"], use_cache=False).logits
    logits.sum().backward()
    parts = [None, None]
    dist.all_gather_object(parts, (logits.detach(), shard["attention_mask"]))
    rows, masks = (torch.cat(part, dim=1) for part in zip(*parts, strict=True))
    return max(
        float((row[mask == 1] - whole[int(mask.sum())]).abs().max()) for row, mask in zip(rows, masks, strict=True)
    )
