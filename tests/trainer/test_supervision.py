"""The warning about EOS is for models that learn to write their own input."""

import pytest
from transformers import AutoModelForTokenClassification

from harness.models import build_model
from smartpad_plugin import attach


def classifier(classes):
    config = build_model().config
    config.num_labels = classes
    return AutoModelForTokenClassification.from_config(config)


LABELS = {
    "own tokens": lambda ids: ids,
    "a verdict on each step": lambda ids: [each % 2 if index % 3 == 2 else -100 for index, each in enumerate(ids)],
    "shifted already": lambda ids: [*ids[1:], -100],
    "none": lambda ids: [-100] * len(ids),
}


@pytest.mark.parametrize(
    ("classes", "labels", "warning"),
    [
        (None, "own tokens", "no EOS token"),
        (None, "a verdict on each step", None),
        (None, "shifted already", None),
        (2, "a verdict on each step", None),
        (384, "own tokens", None),
        (2, "none", "no token at all"),
    ],
)
def test_only_next_token_labels_need_eos(trainer, samples, said, classes, labels, warning):
    data = [{**row, "labels": LABELS[labels](row["input_ids"])} for row in samples()]
    record = trainer(classes and classifier(classes), data, max_steps=1)
    attach(record.trainer, batching="host")
    record.trainer.train()
    assert [warning in line for line in said if "rows supervise" in line] == ([True] if warning else [])
