"""Compares the layouts on the user's own model, with a few made-up samples.

Under ZeRO-3 and FSDP a forward pass is collective. So each check runs all of its passes before it looks at any
result, and the samples are the same on every rank.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..data.collation.fields import IGNORE_INDEX
from ..data.collation.formats import BatchFormat
from ..hooktypes import ModelSupport
from ..models.cross_entropy import finish_logits
from ..models.objective import Tokens
from ..models.parts import has_experts, output_layer, pools, unwrap_model
from ..models.runner import Models, run_pass
from ..planning.rounding import Rounding, round_up
from ..step.layout import PassPlan, StepLayout
from ..step.made_up import made_up
from ..step.passes import Pass, build_pass
from ..step.samples import Samples
from ..step.trie import Trie
from .rehearsal import Rehearsal, as_it_is

# The watched sample sits between two neighbours. The next two samples stand in for those neighbours, and the last
# two are the watched one with other second halves.
_NEIGHBOUR = 7
_PLAIN, _REPLACED, _SWAPPED, _CONTINUED = [0, 1, 2], [3, 1, 4], [2, 1, 0], [0, 5, 2]
_FORKS = [0, 1, 5], [0, 6, 5]
_WATCHED = 1
_EXTRA_PADDING = 24
_COMPARED_FEATURES = 2048
_DENOMINATOR = 101
_UNEQUAL_DENOMINATORS = (11, 101, 3, 1, 1, 1, 1)
_FLOAT32_TOLERANCE = 1e-4
_LOW_PRECISION_TOLERANCE = 0.1
_SEES_PADDING = "in the probe, the amount of padding changed the model's output"


class Probe:
    """`pairs` compares the layers' output, since there only the layers are flattened; otherwise the logits."""

    def __init__(
        self,
        model: Any,
        support: ModelSupport,
        rounding: Rounding,
        pad_id: int,
        pairs: bool,
        precise: bool,
        samples: Samples,
    ) -> None:
        self.model = model
        self._support = support
        self._pairs = pairs
        self._rounding = rounding
        self._pad_id = pad_id
        self._samples = samples
        self._lengths: list[int] = samples.lengths[:, 0].tolist()
        self._rows: list[torch.Tensor] = []
        self._rows_are_stable = False
        self._precise = precise
        self._tolerance = _FLOAT32_TOLERANCE if precise else _LOW_PRECISION_TOLERANCE
        self._loss_arguments: dict[str, Any] = {}
        self.reduction: str | None = None
        self.fused = False
        """Whether the model trains without making logits, as under Liger or cut-cross-entropy."""

    def check_padding(self, with_loss: bool, backward: bool) -> str | None:
        """Why a sample's output, the loss or, with `backward`, a gradient depends on the amount of padding, or None."""
        tight = self._rounding.without_soft_rules().length(max(self._lengths))
        wide = round_up(tight + _EXTRA_PADDING, self._rounding.least_multiple)
        if wide > (self._rounding.learned_positions or wide):
            wide = tight
        # Short samples show an effect of padding best, and leave room for it in a small table of positions.
        narrow = self._rounding.without_soft_rules().length(self._lengths[0])
        cases = [([0, 2], narrow), ([0, 2], wide), ([0, _WATCHED], tight), ([0, _WATCHED], wide)]
        batches = [
            build_pass(self._samples, PassPlan(group, width, None), self._pad_id).inputs for group, width in cases
        ]
        outputs = [self._outputs(batch, group) for batch, (group, _) in zip(batches, cases, strict=True)]
        scores = [self._score(batch, with_loss) for batch in batches[:2]]
        if self._differ([*outputs[1], *outputs[3]], [*outputs[0], *outputs[2]]):
            return _SEES_PADDING
        scale = max(float(scores[0].abs().max()), 1)
        if (scores[1] - scores[0]).abs().max() > self._tolerance * scale:
            return _SEES_PADDING

        def loss_of(batch: dict[str, Any]) -> torch.Tensor:
            return (
                self._score(batch, True) if with_loss else torch.cat(self._outputs(batch, [0, 2])).logsumexp(-1).sum()
            )

        ids = batches[0]["input_ids"][batches[0]["attention_mask"].bool()]
        rehearsal = Rehearsal(self.model, loss_of, batches[0], ids, self._precise, pairs=False, backward=True)
        differs = backward and rehearsal.check([as_it_is(batches[1])])
        return "in the probe, the amount of padding changed the gradient" if differs else None

    def check_left(self, batch_format: BatchFormat) -> str | None:
        """Why rows in this left-padded format give other outputs than right-padded ones, or None."""
        batch = self._rows_batch(_PLAIN)
        expected = self._outputs(batch, _PLAIN)
        batch_format.move_padding(batch)
        batch_format.finish(batch, len(_PLAIN))
        differs = self._differ(self._outputs(batch, _PLAIN), expected)
        return "in the probe, padding on the left changed a sample's output" if differs else None

    def check_rows(self) -> str | None:
        """Why a sample's output depends on its micro-batch, or None. Runs first: the other checks build on it."""
        self._rows = self._outputs(self._rows_batch(_PLAIN), _PLAIN)
        replaced = self._outputs(self._rows_batch(_REPLACED), _REPLACED)
        alone = self._outputs(self._rows_batch([0]), [0])
        self._rows_are_stable = torch.equal(replaced[_WATCHED], self._rows[_WATCHED])
        if self._differ([replaced[_WATCHED], *alone], [self._rows[_WATCHED], self._rows[0]]):
            return "in the probe, a sample's output depended on its padding or on the other rows"
        return None

    def check_causal(self) -> str | None:
        """Why a token sees those after it, or None."""
        half = self._lengths[_WATCHED] // 2
        found = self._outputs(self._rows_batch(_CONTINUED), _CONTINUED)[_WATCHED][:half]
        return "the model's attention is not causal" if self._moved(found, self._rows[_WATCHED][:half]) else None

    def check_shared(self, varlen: bool) -> str | None:
        """Why a sample's output changes when it takes its first half from another, or None."""
        models, half = Models([self.model], lambda _: self._support, varlen), self._lengths[_WATCHED] // 2
        expected, found = self._outputs(self._rows_batch(_CONTINUED), _CONTINUED)[_WATCHED], []
        for group in _FORKS:
            each = self._pass(group, True, Trie(np.arange(3), np.array([0, 0, half])))
            found.append(run_pass(each, models, Tokens(), None, partial(self._outputs, group=group)).output[-1])
        if self._moved(found[0], found[1]):
            return "in the probe, one branch's tokens changed the other's output"
        differs = self._differ(found[0].split(half or 1), expected.split(half or 1))
        return "in the probe, sharing a start changed a sample's output" if differs else None

    def check_loss(self, counts_tokens: bool) -> str | None:
        """Why the loss is neither the sum nor the mean of the tokens' cross-entropies, or None. Sets `reduction`."""
        # The best guess for short samples and the worst for the long one: any weighting by sample then shows.
        labels = self._samples.tokens["labels"]
        for sample, logits in zip(_PLAIN, self._rows, strict=True):
            start = int(self._samples.starts[sample, 0])
            guesses = logits.argmin(-1) if sample == _WATCHED else logits.argmax(-1)
            labels[start + 1 : start + len(logits)] = guesses[:-1].to(labels.device)
        self._samples = replace(self._samples)  # It has cached which tokens have labels.
        if counts_tokens:
            self._loss_arguments = {"num_items_in_batch": torch.tensor(_DENOMINATOR, device=labels.device)}
        self.reduction = self._reduction(self._rows_batch(_PLAIN), self._rows)
        return None if self.reduction else "in the probe, the model's loss was not the plain next-token loss"

    def check_flat(self, varlen: bool, restarts: bool) -> str | None:
        """Why flattening changes a sample's output or the loss, or None."""
        models = Models([self.model], lambda _: self._support, varlen, restarts)
        outputs = []
        for group in (_PLAIN, _REPLACED, _SWAPPED):
            outputs.append(
                run_pass(self._pass(group, True), models, Tokens(), None, partial(self._outputs, group=group)).output
            )
        plain, replaced, swapped = outputs
        if self.reduction:
            ran = run_pass(self._pass(_PLAIN, True), models, Tokens(), None, partial(self._reduction, logits=plain))
            if ran.output != self.reduction:
                return "in the probe, flattening changed the loss"

        # Rounding cannot hide a leak from this test, because it allows no difference at all. With experts even
        # separate rows fail it, as kernels round by each expert's load; swapping the neighbours keeps those loads.
        watched = plain[_WATCHED]
        isolated = torch.equal(replaced[_WATCHED], watched)
        if not isolated and not self._bits_are_stable:
            isolated = torch.equal(swapped[_WATCHED], watched) or (
                self._precise and not self._differ([replaced[_WATCHED]], [watched])
            )
        if not isolated:
            return "in the probe, one sample's tokens changed its neighbour's output"
        if self._differ(plain, self._rows):
            return "in the probe, flattening changed a sample's output"
        return None

    def check_route(self, route: Tokens) -> str | None:
        """Why the loss would be wrong if it were computed by this route, or None."""
        losses = self._losses(self._rows)
        own = _DENOMINATOR if self.reduction == "sum" else sum(map(len, losses))
        denominators = np.array(_UNEQUAL_DENOMINATORS if route.weighs_labels else [own] * len(self._lengths))
        shape = PassPlan(_PLAIN, self._rounding.length(max(self._lengths)), None)
        each = build_pass(
            replace(self._samples, denominators=denominators), shape, self._pad_id, self._rounding.kernel_multiple
        )
        loss = float(
            run_pass(each, Models([self.model], lambda _: self._support, False), route, None, self._with_loss).output[
                "loss"
            ]
        )
        if route.skips and route.weighs_labels and not self._logits_are_as_described():
            return "the model changes its logits in a way that no plugin describes"
        expected = sum(float(part.sum()) / denominators[sample] for sample, part in zip(_PLAIN, losses, strict=True))
        return None if self._close(loss, expected) else "in the probe, reading fewer positions changed the loss"

    def _logits_are_as_described(self) -> bool:
        seen: list[torch.Tensor] = []
        with output_layer(self.model).register_forward_hook(lambda _, __, output: seen.append(output.clone())):
            (logits,) = self._outputs(self._rows_batch([0]), [0])
        described = finish_logits(seen[0][0, : len(logits)], self._support).to(logits)
        return bool(described.shape == logits.shape and torch.allclose(described, logits, self._tolerance / 5, 1e-6))

    def _rows_batch(self, group: Sequence[int]) -> dict[str, Any]:
        return self._pass(group, flatten=False).inputs

    def _pass(self, group: Sequence[int], flatten: bool, trie: Trie | None = None) -> Pass:
        lengths = self._samples.lengths[list(group)]
        width = self._rounding.length(int(lengths.max()))
        shape = StepLayout(self._rounding, flatten, trie=trie).one_pass(lengths, len(group) * width)
        shape = replace(shape, samples=list(group), width=width if self._pairs else shape.width)
        return build_pass(self._samples, shape, self._pad_id)

    def _outputs(self, batch: dict[str, Any], group: Sequence[int]) -> list[torch.Tensor]:
        """Run the model, and return each sample's output at its real positions."""
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        if self._pairs:
            seen: list[torch.Tensor] = []
            with unwrap_model(self.model).base_model.register_forward_hook(
                lambda _, __, output: seen.append(output[0])
            ):
                self.model(**inputs, use_cache=False)
            output = seen[0]
        else:
            output = self.model(**inputs, use_cache=False)["logits"]
        lengths = [self._lengths[sample] for sample in group]
        flat = len(batch["input_ids"]) < len(group) or "attention_mask" not in batch
        real = output[0, : sum(lengths)] if flat else output[batch["attention_mask"].bool().to(output.device)]
        return list(real.to(torch.float32, copy=True).split(lengths))

    def _score(self, batch: dict[str, Any], with_loss: bool) -> torch.Tensor:
        """What the model makes of whole rows: its loss, or a reward model's scores."""
        if with_loss:
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE_INDEX)
            return self.model(**{**batch, "labels": labels}, use_cache=False)["loss"].float()
        if not pools(self.model):
            return torch.zeros(1)
        return self.model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)["logits"].float()

    def _reduction(self, batch: dict[str, Any], logits: list[torch.Tensor]) -> str | None:
        output, losses = self._with_loss(batch), torch.cat(self._losses(logits))
        self.fused = output.get("logits") is None
        # From the very same logits, a loss in float32 is precise even if the layers are not.
        same = not self.fused and torch.equal(output["logits"][0, 0].float(), logits[0][0])
        precise = same and self._rows_are_stable and output["loss"].dtype == torch.float32
        for name, expected in (("sum", float(losses.sum()) / _DENOMINATOR), ("mean", float(losses.mean()))):
            if self._close(float(output["loss"]), expected, precise):
                return name
        return None

    def _with_loss(self, batch: dict[str, Any]) -> Any:
        return self.model(**batch, **self._loss_arguments, use_cache=False)

    def _losses(self, logits: list[torch.Tensor]) -> list[torch.Tensor]:
        """Of each label, for each of the plain samples."""
        labels = self._samples.tokens["labels"].to(logits[0].device).split(self._lengths)
        return [
            -rows[:-1].log_softmax(-1).gather(1, labels[sample][1:, None])[:, 0]
            for sample, rows in zip(_PLAIN, logits, strict=True)
        ]

    def _close(self, loss: float, expected: float, precise: bool = False) -> bool:
        return abs(loss - expected) <= (_FLOAT32_TOLERANCE if precise else self._tolerance) / 10 * abs(expected)

    @property
    def _bits_are_stable(self) -> bool:
        """Experts round by their load, which other tokens change, even if the probe's rows happened not to show it."""
        return self._rows_are_stable and not has_experts(self.model)

    def _moved(self, found: torch.Tensor, expected: torch.Tensor) -> bool:
        """Whether other tokens elsewhere changed an output."""
        return not torch.equal(found, expected) if self._bits_are_stable else self._differ([found], [expected])

    def _differ(self, found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
        for ours, theirs in zip(found, expected, strict=True):
            ours, theirs = ours[:, :_COMPARED_FEATURES], theirs[:, :_COMPARED_FEATURES]
            # An offset common to all logits means nothing, and would dwarf a real difference.
            ours, theirs = ours - ours.mean(-1, keepdim=True), theirs - theirs.mean(-1, keepdim=True)
            errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp_min(1e-12)
            # In low precision a token now and then gets another expert, so the typical token decides.
            error = errors.max() if self._precise else errors.median()
            if not error <= self._tolerance:
                return True
        return False


def probe_samples(longest: int, vocabulary: int, device: torch.device) -> Samples:
    short = min(_NEIGHBOUR, longest)
    samples = made_up([[short], [longest], [short], [short], [short], [longest], [longest]], vocabulary, device)
    ids, half = samples.tokens["input_ids"], np.arange(longest // 2)
    ids[samples.starts[-2:] + half] = ids[samples.starts[_WATCHED] + half]
    return samples
