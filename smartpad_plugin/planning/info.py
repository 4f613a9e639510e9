"""All that the rules read about a run."""

from dataclasses import dataclass, field, replace

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..config.trainer import ModelInfo, TrainerInfo
from ..families.decoders import has_known_mlp, support_of_layers
from ..hooktypes import Loss
from .rounding import round_up


@dataclass(frozen=True)
class RunInfo:
    """`inspection.info` reads it from a live trainer. Before there is one, the config gives what it can."""

    settings: Settings
    facts: RunFacts
    loss: Loss
    models: tuple[ModelInfo, ...]
    """The trained one, and any reference model."""
    trainer: TrainerInfo = field(default_factory=TrainerInfo)
    longest: int | None = None
    """The longest padded row that the run can make, if that is known."""
    kernel_multiple: int = 0

    @classmethod
    def certain(cls, facts: RunFacts, settings: Settings) -> "RunInfo":
        """Only what the config leaves no doubt of, so that a mistake can stop the run before weights load."""
        return cls(settings, facts, _usual_loss(facts), (ModelInfo(support=support_of_layers(facts.model.text)),))

    @classmethod
    def expected(cls, facts: RunFacts, settings: Settings) -> "RunInfo":
        """What training will find, as far as the host's keys and the model's files show it."""
        shape, expected = facts.model, facts.expected
        runs_remote_code = expected.trusts_remote_code and shape.has_code
        remote = "the `forward` in the model's repository" if runs_remote_code else None
        model = replace(
            expected.model,
            unrecognised_code=expected.model.unrecognised_code or remote,
            config=shape.text,
            support=support_of_layers(shape.text),
            zero_3=facts.zero_3,
            towers=bool(shape.with_towers),
            known_mlps=not facts.tuning.own_kernels and (has_known_mlp(shape.text) or not shape.text),
        )
        longest = facts.max_length and round_up(facts.max_length, facts.host_multiple)
        return cls(settings, facts, expected.loss or _usual_loss(facts), (model,), expected.trainer, longest)


def _usual_loss(facts: RunFacts) -> Loss:
    if not facts.has_pairs:
        return Loss("token", reads_logits=False)
    reads_rows = facts.stage == "orpo" or (facts.stage == "rm" and not facts.scores_by_position)
    return Loss("pair", reads="row" if reads_rows else "answer")
