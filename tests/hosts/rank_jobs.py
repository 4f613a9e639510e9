"""Jobs that need more than a config. They are in a module of their own so that the ranks can import them."""

import time
import traceback
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import yaml
from transformers import TrainerCallback

from harness.families import on_reference_kernels
from harness.flash import standing_in_for_flash, use_flash
from harness.fp8 import cuda_shape_rule, to_float8
from harness.fused import counting_fused
from harness.hosts import HOST, Job
from harness.models import changing, no_dropout
from harness.ranks import ROOT
from harness.watch import whole
from smartpad_plugin import ConfigError, read_only
from smartpad_plugin.device.ranks import from_every_rank
from smartpad_plugin.models.loss.objective import Pairs
from smartpad_plugin.models.parts import unwrap_model
from smartpad_plugin.patching import around
from smartpad_plugin.probe.model_checks import ModelChecks
from smartpad_plugin.probe.rehearsal import Rehearsal
from smartpad_plugin.trainer.steps.pass_builder import PassBuilder

CAUSE = "this GPU is out of order"


@dataclass
class WithoutDropout:
    job: Job

    def run(self):
        return self.job.run(no_dropout)


@dataclass
class LeakOnRankOne:
    job: Job

    def run(self):
        def leak(trainer):
            if dist.get_rank() == 1:
                changing(trainer.model.model.norm, lambda output: output + _before(output))

        return self.job.run(leak)


@dataclass
class ChangesOnRankOne:
    """From the second step on, a hook there changes the states. With `substeps`, a callback acts all along.

    That rank also wraps its `prediction_step`.
    """

    job: Job
    substeps: bool

    def run(self):
        def prepare(trainer):
            def begin(*_, **__):
                if trainer.state.global_step == 1:
                    trainer.model.model.norm.register_forward_hook(lambda _, __, output: output + _before(output))

            def halve(*_, **__):
                trainer.model.model.norm.weight.grad /= 2

            events = {"on_step_begin": begin} | ({"on_substep_end": halve} if self.substeps else {})
            if dist.get_rank() == 1:
                trainer.add_callback(type("Own", (TrainerCallback,), events))
                step = trainer.prediction_step
                trainer.prediction_step = lambda *args, **options: step(*args, **options)

        return self.job.run(prepare)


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
            with mock.patch("smartpad_plugin.trainer.agreement.SHORT_WAIT", 2):
                return replace(self.job, stock=dist.get_rank() == 1).run()
        except ConfigError as error:
            raise SystemExit(str(error)) from None


def _before(states):
    return torch.nn.functional.pad(states, (0, 0, 1, -1))


@dataclass
class Fsdp2:
    """accelerate sets up FSDP only on accelerators, so the real `fully_shard` is applied by hand."""

    job: Job

    def run(self, prepare=None):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        def shard(trainer):
            if prepare:
                prepare(trainer)
            mesh = init_device_mesh("cpu", (2,))
            for module in (*unwrap_model(trainer.model).model.layers, trainer.model):
                fully_shard(module, mesh=mesh)
            trainer.accelerator.prepare_model = lambda model, **_: model

        saving = "axolotl.train.save_trained_model" if HOST == "axolotl" else "transformers.Trainer.save_model"
        with mock.patch(saving):
            return self.job.run(shard)


@dataclass
class FailsInProbe:
    """The first layer raises on `ranks` before the first step, so between two gatherings of weights.

    With `in_loss`, it does so only within the trainer's own loss.
    """

    job: Job | Fsdp2
    ranks: tuple[int, ...]
    in_loss: bool = False
    delay: float = 0
    """Seconds by which the other ranks are slower."""
    patches: tuple[tuple[str, object], ...] = ()

    def run(self):
        def prepare(trainer):
            delays, begun = [self.delay], _Begun()
            trainer.add_callback(begun)

            def fail(*_):
                in_loss = any(frame.f_code.co_name == "compute_loss" for frame, _ in traceback.walk_stack(None))
                if begun.training or (self.in_loss and not in_loss):
                    return
                if dist.get_rank() in self.ranks:
                    raise RuntimeError(CAUSE)
                time.sleep(delays.pop() if delays else 0)

            trainer.model.model.layers[0].mlp.register_forward_hook(read_only(fail))

        with ExitStack() as stack:
            for target, value in (("smartpad_plugin.probe.ranks.WAIT_FOR_PEERS", 2), *self.patches):
                stack.enter_context(mock.patch(target, value))
            return self.job.run(prepare)


@dataclass
class FailsAtTheEnd:
    """One of the probe's checks raises on rank 1, behind its last gathering of weights."""

    job: Fsdp2

    def run(self):
        check_causal = ModelChecks.check_causal

        def fail(probe):
            reason = check_causal(probe)
            if dist.get_rank() == 1:
                raise RuntimeError(CAUSE)
            return reason

        with mock.patch.object(ModelChecks, "check_causal", fail):
            return self.job.run()


class _Begun(TrainerCallback):
    training = False

    def on_step_begin(self, *args, **kwargs):
        self.training = True


def swallowing(_, check):
    """The control for `Ranks.agreed`: a rank keeps its error to itself, and goes on to compare answers."""
    try:
        reason = check()
    except RuntimeError:
        reason = "the probe failed"
    return next(filter(None, from_every_rank(reason)), None)


@dataclass
class Float8AllGather:
    """Real torchao layers whose weights the real FSDP2 gathers in float8. `harness.fp8` stands in for the GPU."""

    job: Job
    dequantises: bool = True

    def run(self):
        gathered = set()

        def convert(trainer):
            to_float8(trainer.model, all_gather=True)
            layer = trainer.model.model.layers[0].mlp.up_proj
            layer.register_forward_pre_hook(read_only(lambda module, _: gathered.add(type(module.weight).__name__)))

        def as_it_is(layer, states):
            return torch.nn.functional.linear(states, layer.weight, layer.bias)

        control = mock.patch("smartpad_plugin.probe.undisturbed._without_fp8", as_it_is)
        with cuda_shape_rule(), nullcontext() if self.dequantises else control:
            record = Fsdp2(self.job).run(convert)
        assert gathered == {"Float8TrainingTensor"}
        return replace(record, final_weights=torch.zeros(0))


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
class FlatUnderSdpa:
    """Axolotl allows `batch_flattening` only with kernels that need a GPU. Ringmaster's SDPA takes boundaries too."""

    job: MeshOnCpu

    def run(self):
        with mock.patch("axolotl.utils.schemas.config.AxolotlInputConfig.attn_supports_packing", True):
            return self.job.run()


@dataclass
class WithoutWeights:
    """The control: samples move, but all weigh as the average one does, and a pass of pairs as one micro-batch.

    The probe would notice that and keep the samples in place, so it is blinded.
    """

    job: Job

    def run(self):
        build = PassBuilder.build

        def build_alike(builder, samples, *rest, **options):
            alike = np.full_like(samples.denominators, samples.denominators.mean())
            return build(builder, replace(samples, denominators=alike), *rest, **options)

        with (
            mock.patch.object(Rehearsal, "check", return_value=None),
            mock.patch.object(PassBuilder, "build", build_alike),
            mock.patch.object(Pairs, "scale", return_value=1),
        ):
            return self.job.run()


@dataclass
class WithoutExchange:
    """The control: attention gets this rank's stretch again in place of the others'. `unnoticed` blinds the probe."""

    job: Job
    unnoticed: bool

    def run(self):
        def alone(group, module, attend, *states):
            return attend(*(each.repeat(1, 1, group.degree, 1) for each in states)).chunk(group.degree, 1)[group.rank]

        with (
            mock.patch("smartpad_plugin.models.attention.interface.attend_across", alone),
            mock.patch.object(Rehearsal, "check", return_value=None) if self.unnoticed else nullcontext(),
        ):
            return self.job.run()


@dataclass
class UnderCudasRule:
    """`harness.fp8` says what stands in for the GPU."""

    job: Job

    def run(self):
        with cuda_shape_rule() as checked:
            record = self.job.run()
        assert checked
        return record


@dataclass(frozen=True)
class FromFile(Job):
    """Trains the host's file of this `name` in configs/ for two steps, with the job's model and keys, on a CPU."""

    name: str = ""

    def write_config(self):
        path = super().write_config()
        ours, config = (yaml.safe_load(each.read_text()) for each in (path, ROOT / "configs" / HOST / self.name))
        for key, value in ours.items():
            if key in _FOR_A_CPU or key.endswith("_kernel") or key in self.keys:
                config[key] = value
        data = ROOT / "configs" / "data"
        if HOST == "llamafactory":
            config["dataset_dir"] = str(data)
        else:
            config["datasets"][0]["path"] = str(data / "sample.json")
        config |= {"torch_compile_backend": "aot_eager"} if config.get("torch_compile") else {}
        path.write_text(yaml.safe_dump(config | {"max_steps": 2, "gradient_accumulation_steps": 2}))
        return path


_FOR_A_CPU = {"model_name_or_path", "base_model", "template", "output_dir", "use_cpu", "bf16", "attn_implementation"}
_FOR_A_CPU |= {"dataset_prepared_path", "dataset_num_proc", "dataloader_num_workers", "dataloader_pin_memory"}


@dataclass
class WithFlash:
    """`harness.flash` says what stands in for the GPU."""

    job: Job

    def run(self):
        with standing_in_for_flash() as seen:
            record = self.job.run(use_flash)
        assert seen.calls
        return record


@dataclass
class ReplaysOnRankZero:
    """At this `event` of each step, that rank alone trains on one more batch, under `no_sync`."""

    job: Job
    event: str

    def run(self):
        def prepare(trainer):
            def replay(*_, **__):
                ids = torch.arange(5, 21)[None]
                batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
                with trainer.accelerator.no_sync(trainer.model_wrapped):
                    trainer.training_step(trainer.model_wrapped, batch, torch.tensor(50))

            if dist.get_rank() == 0:
                trainer.add_callback(type("Replays", (TrainerCallback,), {self.event: replay}))

        return self.job.run(prepare)


@dataclass
class OnReferenceKernels:
    job: object

    def run(self):
        with on_reference_kernels():
            return self.job.run()


@dataclass
class Fused:
    """Returns the record, what was fused, and the weights of LoRA's second matrices, which start at zero.

    With `autocast`, the loss runs under it in bf16, which the hosts offer on a CPU only in part.
    """

    job: object
    autocast: bool = False

    def run(self):
        def prepare(trainer):
            if self.autocast:
                trainer.args.bf16 = True  # Only the probe reads it from here on.
                around(
                    trainer, "compute_loss", torch.autocast("cpu")(lambda loss, *args, **kwargs: loss(*args, **kwargs))
                )

        with (
            mock.patch("smartpad_plugin.trainer.steps.fusing.has_fused_rms_norm", lambda _: True),
            counting_fused() as counts,
        ):
            record = self.job.run(prepare)
        moved = [
            whole(weight).flatten() for name, weight in record.trainer.model.named_parameters() if "lora_B" in name
        ]
        return record.detached(), counts, torch.cat(moved) if moved else None
