"""Label smoothing, which the trainer computes from the logits."""

import pytest
import torch

from harness.compare import assert_same_training
from harness.models import as_class, build_model
from smartpad_plugin.models.loss import token_loss

SMOOTHED = {"label_smoothing_factor": 0.2}


def averaging():
    model = build_model()
    model.accepts_loss_kwargs = False
    return model


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("model", [build_model, averaging])
def test_smoothed_passes_merge(both, prompted, model, skip):
    stock, ours, _ = both(model, {"tokens_per_pass": 4096, "skip_unlabelled": skip}, data=prompted(), **SMOOTHED)
    assert len(ours.batches) == 4
    assert ours.real_tokens < 0.8 * stock.real_tokens
    assert (sum(ours.output_positions) < stock.real_tokens / 2) == skip
    assert_same_training(ours, stock)


def test_the_control_whose_labels_weigh_alike_fails(both, monkeypatch, blind):
    def alike(loss_of, targets, *args, **options):
        targets.weights[: targets.count] = torch.mean(targets.weights[: targets.count])
        return token_loss.weighted(loss_of, targets, *args, **options)

    blind()
    monkeypatch.setattr("smartpad_plugin.models.loss.objective.weighted", alike)
    stock, ours, _ = both(averaging, {"tokens_per_pass": 4096}, **SMOOTHED)
    with pytest.raises(AssertionError):
        assert_same_training(ours, stock)


def test_smoothing_that_does_not_shift_its_labels_keeps_the_hosts_layout(both):
    renamed = type("Renamed", (type(build_model()),), {"__module__": "transformers.models.llama.modeling_llama"})
    stock, ours, line = both(lambda: as_class(renamed), **SMOOTHED)
    assert "batching = host: label smoothing" in line
    assert_same_training(ours, stock)
