"""DeepSpeed's real Ulysses attention and loader on gloo ranks, fed by smartpad's collator."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from harness.fp8 import cuda_shape_rule, to_float8
from harness.models import build_model
from harness.watch import Record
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


@dataclass
class TrainerScript:
    """A plain Trainer that the launcher shards. Without smartpad, it pads and gives positions by hand."""

    tokenizer: Path
    attached: bool

    def run(self):
        lengths = [5 + 7 * index % 37 for index in range(22)]
        samples = [{"input_ids": list(range(3, 3 + n)), "labels": list(range(3, 3 + n))} for n in lengths]
        options = {"max_steps": 4, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
        options |= {"optim": "sgd", "learning_rate": 0.05, "logging_steps": 1, "save_strategy": "no"}
        arguments = TrainingArguments("out", use_cpu=True, report_to="none", ddp_backend="gloo", **options)
        tokenizer = AutoTokenizer.from_pretrained(self.tokenizer)
        collator = DataCollatorForSeq2Seq(tokenizer) if self.attached else partial(_by_hand, tokenizer)
        record = Record()
        record.follow(Trainer(build_model(), arguments, collator, samples))
        if self.attached:
            attach(record.trainer)
        with _registering(), mock.patch.object(dist, "all_gather", _gather_uneven):
            record.trainer.train()
        return record


def _by_hand(tokenizer, samples):
    batch = DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=64)(samples)
    return {**batch, "position_ids": torch.arange(64).repeat(len(samples), 1)}


def _gather_uneven(tensor_list, tensor, group=None, async_op=False):
    """Stands in for NCCL, which gathers tensors of different shapes."""
    gathered = [None] * len(tensor_list)
    dist.all_gather_object(gathered, tensor.detach(), group)
    for part, values in zip(tensor_list, gathered, strict=True):
        part.copy_(values)


@contextmanager
def _registering():
    """DeepSpeed replaces every attention function of the process, and makes its groups only once."""
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as groups

    fresh = mock.patch.multiple(groups, _SEQUENCE_PARALLEL_GROUP=None, _SEQUENCE_DATA_PARALLEL_GROUP=None)
    with mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping), fresh:
        yield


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
    stack.enter_context(_registering())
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
