"""Measures a vision-language model's data for `smartpad plan --data`. Axolotl tokenises that in its collator."""

from hashlib import sha256
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from smartpad_plugin.data.lengths import label_counts, row_ids, row_lengths
from smartpad_plugin.trial.driver import MediaInfo, Tokenised

_MOST_COLLATED = 1_000


def collated(cfg: Any, data: Any, tokenizer: Any) -> Tokenised:
    """Only the first samples, since every image is processed."""
    from axolotl.loaders.utils import load_model_config

    collator, rows, contents = _collator(cfg, tokenizer), [], []
    for sample in islice(data, _MOST_COLLATED):
        batch = collator([sample])
        pixels = [
            values.float().numpy() for name, values in batch.items() if name.startswith(("pixel", "input_features"))
        ]
        contents.append(tuple(sha256(image.tobytes()).digest() for image in pixels))
        rows.append({name: np.asarray(batch[name][0]) for name in ("input_ids", "labels")})
    ids, labels = row_ids(rows, len(rows)), label_counts(rows, len(rows))
    media = MediaInfo(load_model_config(cfg), contents)
    return Tokenised(row_lengths(rows, None)[0], ids=ids, labels=labels, media=media)


def _collator(cfg: Any, tokenizer: Any) -> Any:
    """Real training arguments would ask for a GPU, so this gives the builder those that it reads."""
    from axolotl.core.builders import HFCausalTrainerBuilder
    from axolotl.loaders import load_processor
    from axolotl.utils.chat_templates import get_chat_template_from_config

    arguments = SimpleNamespace(
        pretraining=False,
        sample_packing=False,
        chat_template=cfg.chat_template and get_chat_template_from_config(cfg=cfg, tokenizer=tokenizer),
        image_size=cfg.image_size,
        image_resize_algorithm=cfg.image_resize_algorithm,
    )
    return HFCausalTrainerBuilder(cfg, None, tokenizer, load_processor(cfg, tokenizer)).build_collator(arguments)
