"""What a trainer's loss is made of. The built-in answer to `smartpad_describe_loss`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ..hookspecs import hookimpl
from ..hooktypes import Loss
from ..origins import is_unrecognised, methods_of
from ..patching import class_name, comes_from, is_replaced
from ..private.of_trainers import INNER_LOSS, LOOPS

_LOSS_METHODS: tuple[str, ...] = ("training_step", "compute_loss", INNER_LOSS, "get_batch_samples")
_LOSS_METHODS += ("get_batch_loss_metrics", "concatenated_forward", "compute_preference_loss", "get_batch_logps")
_LOSS_METHODS += ("dpo_loss", "cpo_loss", "odds_ratio_loss")
_TRAINER = "transformers.trainer.Trainer"
_SFT = "trl.trainer.sft_trainer.SFTTrainer"
_DPO = "trl.trainer.dpo_trainer.DPOTrainer"
_REWARD = "trl.trainer.reward_trainer.RewardTrainer"
_ORPO = {"trl.trainer.orpo_trainer.ORPOTrainer", "trl.experimental.orpo.orpo_trainer.ORPOTrainer"}
_CPO = {"trl.trainer.cpo_trainer.CPOTrainer", "trl.experimental.cpo.cpo_trainer.CPOTrainer"}
_MASK_PADDING = ("KTOTrainer", "GRPOTrainer", "RLOOTrainer")
ADDS_TOKEN_MEAN = "the loss adds a mean over the chosen tokens of each micro-batch"
OF_MICRO_BATCHES = Loss(None, "the trainer makes its loss from whole micro-batches", masks_padding=True)
# Each of these gives a pair a loss that does not depend on the other pairs of its micro-batch.
_PER_PAIR_LOSSES = frozenset(
    {"sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "sppo_hard", "apo_zero"}
    | {"apo_down", "discopop", "orpo", "simpo"}
)


@hookimpl(trylast=True)
def smartpad_describe_loss(trainer: Any) -> Loss:
    return describe(trainer)


def describe(trainer: Any, known: Collection[str] = (), sums_tokens: bool = False) -> Loss:
    """Describe a transformers or TRL trainer.

    `known` vouches for classes that override methods but not the loss, and `sums_tokens` for its `compute_loss_func`.
    """
    classes = {class_name(cls) for cls in type(trainer).__mro__}
    if (sums_tokens or _smooths_next_tokens(trainer)) and classes.isdisjoint({_DPO, _REWARD, *_ORPO, *_CPO}):
        return unread_trainer(trainer, known) or Loss("token", reads_logits=_SFT in classes, by_function=True)
    if custom := custom_loss(trainer, known):
        return custom
    if _DPO in classes:
        return pair_loss(getattr(trainer, "loss_types", None) or trainer.loss_type)
    if _REWARD in classes:
        return Loss("pair")
    if classes & _ORPO:  # Its mean over tokens takes in the prompt.
        return Loss("pair", ADDS_TOKEN_MEAN)
    if classes & _CPO:
        return Loss("pair", ADDS_TOKEN_MEAN, reads="answer") if trainer.cpo_alpha else pair_loss(trainer.loss_type)
    return Loss("token", reads_logits=_SFT in classes)


def pair_loss(kinds: str | Collection[str]) -> Loss:
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        if kind not in _PER_PAIR_LOSSES:
            return Loss("pair", f"the {kind} loss depends on the other pairs of a micro-batch", reads="answer")
    return Loss("pair", reads="answer")


def custom_loss(trainer: Any, known: Collection[str]) -> Loss | None:
    if custom := unread_trainer(trainer, known):
        return custom
    if getattr(trainer, "compute_loss_func", None) is not None:
        return Loss(None, "the trainer has a custom loss function")
    if trainer.label_smoother is not None:
        return Loss(None, "label smoothing replaces the model's loss, and not by one over the next tokens")
    return None


def _smooths_next_tokens(trainer: Any) -> bool:
    """The trainer shifts the labels for its smoother only if it knows the model's class as a causal one."""
    smoother = getattr(trainer, "label_smoother", None)
    if getattr(trainer, "compute_loss_func", None) or not comes_from(smoother, ["transformers"]):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    return type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def step_methods(cls: type) -> tuple[str, ...]:
    """The methods of this trainer that have a part in a step's loss."""
    return tuple(dict.fromkeys([*_LOSS_METHODS, *LOOPS, *methods_of(cls, "training_step")]))


def loss_methods(cls: type) -> tuple[str, ...]:
    """Those of them that run within `compute_loss`."""
    outer = ("training_step", "get_batch_samples")
    return tuple(
        dict.fromkeys([*(name for name in _LOSS_METHODS if name not in outer), *methods_of(cls, "compute_loss")])
    )


def unread_trainer(trainer: Any, known: Collection[str]) -> Loss | None:
    if (loss := _unread(trainer, known, step_methods(type(trainer)))) is None:
        return None
    within, function = _unread(trainer, known, loss_methods(type(trainer))), getattr(trainer, "compute_loss_func", None)
    loss = replace(loss, masks_padding=loss.masks_padding and not is_unrecognised(function))
    return replace(loss, known_within=(within is None or within.masks_padding) and not is_unrecognised(function))


def _unread(trainer: Any, known: Collection[str], methods: Collection[str]) -> Loss | None:
    """The known packages have trainers too whose loss smartpad has not read."""
    vouched = {_TRAINER, _SFT, _DPO, _REWARD, *_ORPO, *_CPO, *known}
    for name in methods:
        if is_unrecognised(vars(trainer).get(name)) or (name in _LOSS_METHODS and is_replaced(trainer, name)):
            return Loss(None, f"the trainer's `{name}` was replaced, so its loss is not known")
    defined = [(cls, name) for name in methods for cls in type(trainer).__mro__ if name in vars(cls)]
    unrecognised = [(cls, name) for cls, name in defined if is_unrecognised(vars(cls)[name])]
    own = unrecognised or [
        (cls, name) for cls, name in defined if name in _LOSS_METHODS and class_name(cls) not in vouched
    ]
    if not own:
        return None
    if not unrecognised and all(cls.__name__ in _MASK_PADDING for cls, _ in own):
        return OF_MICRO_BATCHES
    return Loss(None, f"{own[0][0].__name__} has its own `{own[0][1]}`, so its loss is not known")
