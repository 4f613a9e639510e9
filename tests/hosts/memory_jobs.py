"""Jobs on memory. They are in a module of their own so that the ranks can import them."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest import mock

from harness.small_gpu import SmallGpu, count_layer_calls
from smartpad_plugin.patching import around
from smartpad_plugin.trainer.memory.planning import MemoryPlan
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
        def choose(plan, _):
            is_last = plan._trainer.args.process_index == plan._trainer.args.world_size - 1
            return (KEPT[plan._trainer.state.global_step] if is_last else 2) * plan._training

        calls = []
        with mock.patch.object(MemoryPlan, "_choose", choose if self.scripted else MemoryPlan._choose):
            record = self.job.run(lambda trainer: calls.append(count_layer_calls(trainer)))
        steps, layers = [step for step, _ in calls[0]], record.trainer.model.config.num_hidden_layers
        runs = [steps.count(step) / record.steps.count(step) / layers for step in sorted(set(record.steps))]
        return record.detached(), runs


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
