"""Jobs on memory. They are in a module of their own so that the ranks can import them."""

import os
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

from harness.small_gpu import SmallGpu, count_layer_calls, counting_savings, forcing
from smartpad_plugin.patching import around
from smartpad_plugin.trainer.steps.late_sync import LateSync

KEPT = [0, 1, 2, 1]


@dataclass
class Counted:
    """Returns the record, and for each step how often a layer ran in a pass that trains.

    With `scripted`, the last rank has room for `KEPT` layers in each step, and any other for both.
    """

    job: Any
    scripted: bool = False

    def run(self):
        def rung_of(ladder):
            trainer = trainers[0]
            is_last = trainer.args.process_index == trainer.args.world_size - 1
            return ladder.checkpointed + (KEPT[trainer.state.global_step] if is_last else 2)

        def prepare(trainer):
            trainers.append(trainer)
            calls.append(count_layer_calls(trainer))

        calls, trainers = [], []
        with forcing(rung_of) if self.scripted else nullcontext():
            record = self.job.run(prepare)
        steps, layers = [step for step, _ in calls[0]], record.trainer.model.config.num_hidden_layers
        runs = [steps.count(step) / record.steps.count(step) / layers for step in sorted(set(record.steps))]
        return record.detached(), runs


@dataclass
class OnTheLowestRung:
    """Returns the record, and how many tiles ran and inputs went to host RAM."""

    job: Any

    def run(self):
        with forcing(lambda ladder: ladder.lowest), counting_savings() as counts:
            return self.job.run().detached(), counts


@dataclass
class ShortOnRankOne:
    """That rank has a third of the memory that the stock run's steps take there. Returns both and the refusals."""

    job: Any
    stock: Any
    redoes: bool = True

    def run(self):
        def on(gpu):
            def train(original, *args, **kwargs):
                with gpu:
                    return original(*args, **kwargs)

            return lambda trainer: around(trainer, "training_step", train)

        stock = self.stock.run(on(roomy := SmallGpu())).detached()
        gpu = SmallGpu(roomy.most // 3 if os.environ["RANK"] == "1" else float("inf"))
        with ExitStack() as stack:
            if not self.redoes:
                stack.enter_context(mock.patch("smartpad_plugin.trainer.bridge.can_redo_step", lambda *_: False))
            return self.job.run(on(gpu)).detached(), stock, gpu.refusals


@dataclass
class Overlapping:
    """As if the gradients were large. Returns the record, and for each step whether a real pass synced them."""

    job: Any

    def run(self):
        syncing, overlapped = LateSync.syncing, []

        def noting(sync):
            overlapped.append(not sync._model.require_backward_grad_sync)
            return syncing(sync)

        with (
            mock.patch("smartpad_plugin.trainer.steps.late_sync.WORTH_OVERLAPPING", 0),
            mock.patch.object(LateSync, "syncing", noting),
        ):
            return self.job.run().detached(), overlapped
