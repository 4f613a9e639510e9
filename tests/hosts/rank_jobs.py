"""Jobs that need more than a config. They are in a module of their own so that the ranks can import them."""

from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from harness.hosts import HOST, Job
from smartpad_plugin import ConfigError
from smartpad_plugin.trainer.batcher import Batcher
from smartpad_plugin.trainer.steps import Steps


@dataclass
class LeakOnRankOne:
    job: Job

    def run(self):
        def leak(trainer):
            if dist.get_rank() == 1:
                trainer.model.model.norm.register_forward_hook(lambda _, __, output: output + _before(output))

        return self.job.run(leak)


@dataclass
class DiffersOnRankOne:
    job: Job

    def run(self):
        return replace(self.job, keys={**self.job.keys, "pad_to_multiple_of": 16 * (1 + dist.get_rank())}).run()


@dataclass
class DisabledOnRankOne:
    job: Job

    def run(self):
        try:
            with mock.patch("smartpad_plugin.verify.agreement.SHORT_WAIT", 2):
                return replace(self.job, stock=dist.get_rank() == 1).run()
        except ConfigError as error:
            raise SystemExit(str(error)) from None


def _before(states):
    return torch.nn.functional.pad(states, (0, 0, 1, -1))


@dataclass
class Fsdp2:
    """accelerate sets up FSDP only on accelerators, so the real `fully_shard` is applied by hand."""

    job: Job

    def run(self):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        def shard(trainer):
            mesh = init_device_mesh("cpu", (2,))
            for module in (*trainer.model.model.layers, trainer.model):
                fully_shard(module, mesh=mesh)
            trainer.accelerator.prepare_model = lambda model, **_: model

        saving = "axolotl.train.save_trained_model" if HOST == "axolotl" else "transformers.Trainer.save_model"
        with mock.patch(saving):
            return self.job.run(shard)


@dataclass
class MeshOnCpu:
    """Axolotl asks for a mesh of CUDA devices for context parallelism. One of CPUs stands in for it."""

    job: Job

    def run(self):
        from torch.distributed.device_mesh import init_device_mesh

        def on_cpu(device_type, *args, **kwargs):
            return init_device_mesh("cpu", *args, **kwargs)

        with mock.patch("torch.distributed.device_mesh.init_device_mesh", on_cpu):
            return self.job.run()


@dataclass
class WithoutWeights:
    """The control: samples move, but all weigh as the average one does, and a pass of pairs as one micro-batch."""

    job: Job

    def run(self):
        build = Batcher.build

        def build_alike(batcher, samples, *rest):
            alike = np.full_like(samples.denominators, samples.denominators.mean())
            return build(batcher, replace(samples, denominators=alike), *rest)

        with (
            mock.patch.object(Batcher, "build", build_alike),
            mock.patch.object(Steps, "weigh_pairs", lambda _, original, *args, **kwargs: original(*args, **kwargs)),
        ):
            return self.job.run()
