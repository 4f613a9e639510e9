"""Compares the layouts on the user's own model, with a few made-up samples.

Under ZeRO-3 and FSDP a forward pass is collective. So each check runs all of its passes before it looks at any
result, and the samples are the same on every rank.

Logits for all positions could take more memory than a step of short samples. So the output layer gets only a few, and
layouts are compared by what it would have got.
"""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.collation.fields import IGNORE_INDEX
from ..data.collation.formats import BatchFormat
from ..hooktypes import ModelSupport
from ..models.calls import Calls
from ..models.flatten import NOT_AS_THEY_ARE
from ..models.loss.cross_entropy import finish_logits
from ..models.loss.objective import Tokens
from ..models.parts import has_experts, output_layer, pools, unwrap_model
from ..models.runner import ModelSetup, run_pass
from ..passes.build import HostPass, Pass, build_pass
from ..planning.rounding import Rounding, round_up
from ..planning.side import Side
from ..samples.samples import Samples
from ..samples.trie import Trie
from ..step.layout import PassPlan, StepLayout
from .made_up import made_up
from .rehearsal import Rehearsal
from .tolerances import COMPARED_FEATURES, LOGITS, LOSS_OF_LOGITS, OUTPUT, leaks, loss_differs, outputs_differ

# Two short samples and a long one, and twice the long one with another second half.
_SHORT, _LONG, _OTHER, _CONTINUED, _BRANCH = range(5)
_PLAIN = [_SHORT, _LONG]
_NEIGHBOUR = 7
_WITH_LOGITS = (4, _NEIGHBOUR)
_EXTRA_PADDING = 24
_UNEQUAL_DENOMINATORS = (11, 101, 1, 1, 1)
NOT_CAUSAL = "the model's attention is not causal"
LEAKS = "in the probe, one sample's tokens changed its neighbour's output"


@dataclass
class ModelChecks:
    model: nn.Module
    support: ModelSupport
    rounding: Rounding
    pad_id: int
    pairs: bool
    precise: bool
    samples: Samples
    count: torch.Tensor | None
    """The count of labels to hand the model, if it takes one."""
    narrows: bool
    """Whether the output layer may get fewer positions. Unrecognised code may read the logits, and so gets them all."""
    reduction: str | None = None
    fused: bool = False
    """Whether the model trains without making logits, as under Liger or cut-cross-entropy."""
    _rows_are_stable: bool = True
    _projected: torch.Tensor | None = None
    """The output layer's result at the first positions of the plain samples. `_logits` is the model's."""
    _logits: torch.Tensor = field(default_factory=lambda: torch.zeros(0))
    _losses: list[torch.Tensor] = field(default_factory=list)
    """Of each label, for each of the plain samples."""

    @cached_property
    def setup(self) -> ModelSetup:
        return ModelSetup({unwrap_model(self.model): self.support})

    def check_padding(self, with_loss: bool, backward: bool) -> str | None:
        """Why a sample's output, the loss or, with `backward`, a gradient depends on the amount of padding, or None."""
        required, group = self.rounding.without_soft_rules(), [_LONG]
        tight = required.length(self._length(_LONG))
        wide = round_up(tight + _EXTRA_PADDING, required.least_multiple)
        if wide > (required.learned_positions or wide):
            group, tight, wide = [_SHORT], required.length(self._length(_SHORT)), tight
        batches = [
            build_pass(self.samples, PassPlan(group, width, None), self.pad_id).inputs for width in (tight, wide)
        ]
        seen = []

        def loss_of(batch: dict[str, Any]) -> torch.Tensor:
            output, (states,) = self._run(batch, group, with_loss)
            seen.append((states.detach(), output["logits"].detach().float() if pools(self.model) else torch.zeros(1)))
            return output["loss"] if with_loss else states.logsumexp(-1).sum()

        ids = batches[0]["input_ids"][0, : self._length(group[0])]
        rehearsal = Rehearsal(self.model, loss_of, batches[0], ids, self.precise, False, backward)
        changed = rehearsal.check([HostPass(batches[1])], self.setup)
        for (states, scores), (wider, other) in pairwise(seen):
            scored = (other - scores).abs().max() > OUTPUT.of(self.precise) * scores.abs().max().clamp_min(1)
            if scored or self._differ([wider], [states]):
                return "in the probe, the amount of padding changed the model's output"
        return "in the probe, the amount of padding changed the loss or its gradient" if changed else None

    def check_left(self, batch_format: BatchFormat) -> str | None:
        """Why rows in this left-padded format give other outputs than right-padded ones, or None."""
        batch = self._pass(_PLAIN).inputs
        expected = self._run(batch, _PLAIN)[1]
        batch_format.move_padding(batch)
        batch_format.finish(batch, len(_PLAIN))
        differs = self._differ(self._run(batch, _PLAIN)[1], expected)
        return "in the probe, padding on the left changed a sample's output" if differs else None

    def check_call(self, calls: Calls, side: Side) -> str | None:
        """Why removing the padding within a call changes the output of rows that are padded on this side, or None."""
        batch = self._pass(_PLAIN).inputs
        BatchFormat(side).move_padding(batch)
        expected = self._rows[: len(_PLAIN)] if side == "right" else self._run(batch, _PLAIN)[1]
        with calls.stepping(), calls.active(lambda rows, _: rows, is_probe=True):
            found = self._run(batch, _PLAIN)[1]
        if calls.last is None:
            return NOT_AS_THEY_ARE
        return "in the probe, flattening a call changed a sample's output" if self._differ(found, expected) else None

    def check_causal(self) -> str | None:
        """Why a token sees those after it, or None. It may be another row that it sees, which `check_rows` tells."""
        half = self._length(_LONG) // 2
        return NOT_CAUSAL if self._moved(self._rows[_CONTINUED][:half], self._rows[_LONG][:half]) else None

    def check_rows(self) -> str | None:
        """Why a sample's output depends on its micro-batch, or None. A flat row that passes has shown this too."""
        (_, replaced), (alone,) = self._outputs([_OTHER, _LONG]), self._outputs([_SHORT])
        self._rows_are_stable = torch.equal(replaced, self._rows[_LONG])
        differs = self._differ([replaced, alone], [self._rows[_LONG], self._rows[_SHORT]])
        return "in the probe, a sample's output depended on its padding or on the other rows" if differs else None

    def check_shared(self, varlen: bool, state_kernels: bool) -> str | None:
        """Why a sample's output changes when it takes its first half from another, or None."""
        setup, half = replace(self.setup, varlen=varlen, state_kernels=state_kernels), self._length(_LONG) // 2
        trie = Trie(np.arange(3), np.array([0, 0, half]))
        found, other = (self._outputs([_SHORT, first, _CONTINUED], setup, trie)[-1] for first in (_LONG, _BRANCH))
        if self._moved(found, other):
            return "in the probe, one branch's tokens changed the other's output"
        differs = self._differ(found.split(half or 1), self._rows[_CONTINUED].split(half or 1))
        return "in the probe, sharing a start changed a sample's output" if differs else None

    def check_loss(self) -> str | None:
        """Why the loss is neither the sum nor the mean of the tokens' cross-entropies, or None. Sets `reduction`."""
        output = self._with_loss(self._labelled_pass(self._labelled).inputs)
        self.fused = output.get("logits") is None
        self._losses = self._losses_from(self._logits if self.fused else output["logits"])
        # From the very same logits, a loss in float32 is precise even if the layers are not.
        self.reduction = self._reduction(
            float(output["loss"]), not self.fused and output["loss"].dtype == torch.float32
        )
        return None if self.reduction else "in the probe, the model's loss was not the plain next-token loss"

    def check_flat(self, varlen: bool, state_kernels: bool, runs: int = 1) -> str | None:
        """Why flattening changes a sample's output, or None. Two `runs` of each input show the kernels' own noise."""
        setup = replace(self.setup, varlen=varlen, state_kernels=state_kernels)
        # Kernels round by each expert's load, which swapping the neighbours keeps. Some also round by the order
        # within a load.
        groups = [[_SHORT, _LONG, _OTHER], [_OTHER, _LONG, _SHORT]]
        groups += [[_OTHER, _LONG, _OTHER]] * (has_experts(self.model) and not self.precise)
        outputs = [[self._outputs(group, setup) for _ in range(runs)] for group in groups]
        plain, *others = ([middle for _, middle, _ in of_group] for of_group in outputs)
        tolerated = self.precise and not self._bits_are_stable and not self._differ(others[0], plain)
        if not tolerated and leaks(plain, others):
            return LEAKS
        differs = self._differ(outputs[0][0], [self._rows[sample] for sample in groups[0]])
        return "in the probe, flattening changed a sample's output" if differs else None

    def check_route(self, objective: Tokens) -> str | None:
        """Why the loss would be wrong if it were computed in this way, or None."""
        losses = self._losses
        own = int(self.count) if self.count is not None and self.reduction == "sum" else sum(map(len, losses))
        denominators = np.array(_UNEQUAL_DENOMINATORS if objective.weighs_labels else [own] * len(self.samples.lengths))
        labelled = self._labelled_pass(replace(self._labelled, denominators=denominators))
        output = run_pass(labelled, replace(self.setup, objective=objective), self._with_loss)
        if objective.skips and objective.weighs_labels and not self._logits_are_as_described():
            return "the model changes its logits in a way that no plugin describes"
        expected = sum(float(part.sum()) / denominators[sample] for sample, part in zip(_PLAIN, losses, strict=True))
        same = self._close(float(output["loss"]), expected)
        return None if same else "in the probe, reading fewer positions changed the loss"

    @cached_property
    def _rows(self) -> list[torch.Tensor]:
        """The output of the first four samples, in padded rows."""

        def keep(layer: nn.Module, args: Any, output: torch.Tensor) -> None:
            self._projected = output[:, : self._with_logits[_LONG]].clone()

        layer = None if self.pairs else output_layer(self.model)
        with nullcontext() if layer is None else layer.register_forward_hook(keep):
            output, plain = self._run(self._pass(_PLAIN).inputs, _PLAIN)
        if not self.pairs and output.get("logits") is not None:
            self._logits = output["logits"][:, : self._with_logits[_LONG]].to(torch.float32, copy=True)
        del output
        return [*plain, *self._outputs([_OTHER, _CONTINUED])]

    @property
    def _with_logits(self) -> list[int]:
        """How many tokens of each plain sample the loss's checks take. An unrecognised one may depend on positions."""
        whole = list(map(self._length, _PLAIN))
        return list(map(min, whole, _WITH_LOGITS)) if self.narrows else whole

    @cached_property
    def _labelled(self) -> Samples:
        """Its labels are the best guess for the short sample and the worst for the long one, so any weighting shows."""
        assert self._rows
        lengths, labels = self.samples.lengths.copy(), self.samples.tokens["labels"].clone()
        lengths[_PLAIN, 0] = self._with_logits
        for sample, choose in ((_SHORT, torch.argmax), (_LONG, torch.argmin)):
            start, count = self.samples.starts[sample, 0] + 1, lengths[sample, 0] - 1
            labels[start : start + count] = choose(self._logits[sample, :count], -1).to(labels.device)
        return replace(self.samples, tokens={**self.samples.tokens, "labels": labels}, lengths=lengths)

    def _labelled_pass(self, samples: Samples) -> Pass:
        rounding = self.rounding.without_soft_rules()
        planned = PassPlan(_PLAIN, rounding.length(int(samples.lengths[_LONG, 0])), None)
        return build_pass(samples, planned, self.pad_id, rounding.least_multiple)

    def _losses_from(self, logits: torch.Tensor) -> list[torch.Tensor]:
        labels = self._labelled_pass(self._labelled).inputs["labels"][:, 1:].to(logits.device)
        rows = zip(logits, labels, self._labelled.lengths[_PLAIN, 0] - 1, strict=True)
        return [
            -own[:count].float().log_softmax(-1).gather(1, wanted[:count, None])[:, 0] for own, wanted, count in rows
        ]

    def _logits_are_as_described(self) -> bool:
        if self._projected is None or self._projected.shape != self._logits.shape:
            return False
        described = finish_logits(self._projected[_SHORT], self.support).to(self._logits)
        return bool(torch.allclose(described, self._logits[_SHORT], LOGITS.of(self.precise), 1e-6))

    def _length(self, sample: int) -> int:
        return int(self.samples.lengths[sample, 0])

    def _pass(self, group: list[int], flatten: bool = False, trie: Trie | None = None) -> Pass:
        lengths = self.samples.lengths[group]
        width = self.rounding.length(int(lengths.max()))
        planned = StepLayout(self.rounding, flatten, trie=trie).one_pass(lengths, len(group) * width)
        planned = replace(planned, samples=group, width=width if self.pairs else planned.width)
        return build_pass(self.samples, planned, self.pad_id)

    def _outputs(
        self, group: list[int], flat: ModelSetup | None = None, trie: Trie | None = None
    ) -> list[torch.Tensor]:
        step_pass, run = self._pass(group, flat is not None, trie), partial(self._run, group=group)
        return list((run_pass(step_pass, flat or self.setup, run))[1])

    def _run(self, batch: dict[str, Any], group: list[int], with_loss: bool = False) -> tuple[Any, list[torch.Tensor]]:
        """Return the model's output, and each sample's part of it at its real positions."""
        inputs, hidden, read = {name: value for name, value in batch.items() if name != "labels"}, [], []
        lengths, multiple = list(map(self._length, group)), self.rounding.least_multiple
        columns = slice(round_up(_NEIGHBOUR, multiple))
        if with_loss:  # The last tokens have seen all others, and the padding follows them.
            inputs["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE_INDEX)
            columns = slice(max(max(lengths) - _WITH_LOGITS[0], 0) // multiple * multiple, None)

        def narrow(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            if not args or args[0].shape[:-1] != batch["input_ids"].shape:
                return None
            read.append(args[0])
            if with_loss:  # Only now, since a fused loss does not come here.
                inputs["labels"].set_(inputs["labels"][:, columns].clone())
            return args[0][:, columns], *args[1:]

        # A loss within `forward` itself may index the logits by the mask.
        apart = "loss_function" in inspect.unwrap(type(unwrap_model(self.model)).forward).__code__.co_names
        layer = output_layer(self.model) if self.narrows and (apart or not with_loss) else None
        with (
            unwrap_model(self.model).base_model.register_forward_hook(lambda _, __, out: hidden.append(out[0])),
            nullcontext() if layer is None else layer.register_forward_pre_hook(narrow, prepend=True),
        ):
            output = self.model(**inputs, use_cache=False)
        if self.pairs or pools(self.model) or output.get("logits") is None:
            states = hidden[0]  # For pairs only the layers are flattened.
        else:
            states = read[0] if read else output["logits"][..., :COMPARED_FEATURES]
        flat = len(batch["input_ids"]) < len(group) or "attention_mask" not in batch
        real = states[0, : sum(lengths)] if flat else states[batch["attention_mask"].bool().to(states.device)]
        return output, list(real.to(torch.float32, copy=True).split(lengths))

    def _reduction(self, loss: float, precise: bool) -> str | None:
        losses = torch.cat(self._losses)
        expected = {"mean": losses.mean()} | ({} if self.count is None else {"sum": losses.sum() / int(self.count)})
        return next((name for name, value in expected.items() if self._close(loss, float(value), precise)), None)

    def _with_loss(self, batch: dict[str, Any]) -> Any:
        return self.model(**batch, **{} if self.count is None else {"num_items_in_batch": self.count}, use_cache=False)

    def _close(self, loss: float, expected: float, precise: bool = False) -> bool:
        return not loss_differs(loss, expected, LOSS_OF_LOGITS.of(precise or self.precise))

    @property
    def _bits_are_stable(self) -> bool:
        """Experts round by their load, which other tokens change, even if the probe's rows happened not to show it."""
        return self._rows_are_stable and not has_experts(self.model)

    def _moved(self, found: torch.Tensor, expected: torch.Tensor) -> bool:
        """Whether other tokens elsewhere changed an output."""
        return not torch.equal(found, expected) if self._bits_are_stable else self._differ([found], [expected])

    def _differ(self, found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
        return outputs_differ(found, expected, self.precise)


def probe_samples(longest: int, vocabulary: int, device: torch.device) -> Samples:
    short = min(_NEIGHBOUR, longest)
    samples = made_up([[short], [longest], [short], [longest], [longest]], vocabulary, device)
    ids, half = samples.tokens["input_ids"], np.arange(longest // 2)
    ids[samples.starts[_CONTINUED:] + half] = ids[samples.starts[_LONG] + half]
    ids[samples.starts[_OTHER]] = ids[samples.starts[_SHORT]]  # A flat row's padding repeats its first token.
    return samples
