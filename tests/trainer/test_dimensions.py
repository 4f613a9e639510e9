"""The weights that `smartpad plan` counts from a config, against those of transformers' own model."""

import pytest
import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from smartpad_plugin import RunFacts
from smartpad_plugin.config.dimensions import dimensions_of
from smartpad_plugin.config.model import shape_from_config
from smartpad_plugin.families.decoders import has_known_sizes

KINDS = [kind for kind in CONFIG_MAPPING if has_known_sizes({"model_type": kind})]


def counted(config):
    shape = shape_from_config(config, "")
    model = dimensions_of(RunFacts(model=shape))
    return model.in_layers(model.experts) + model.words * model.width * (1 if shape.is_tied else 2)


def test_every_type_that_gets_a_table_is_counted_to_a_tenth():
    ratios = {}
    for kind in KINDS:
        config = CONFIG_MAPPING[kind](**({"head_dim": 128} if kind == "ministral" else {}))
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and has_known_sizes(config.to_dict()) and not config.sub_configs:
            with torch.device("meta"):
                ratios[kind] = counted(config.to_dict()) / AutoModelForCausalLM.from_config(config).num_parameters()
    assert len(ratios) > 25
    assert {kind: ratio for kind, ratio in ratios.items() if ratio != pytest.approx(1, abs=0.1)} == {}


def test_what_gemma_3s_config_leaves_out_is_its_classes_default():
    given = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34}
    whole = CONFIG_MAPPING["gemma3_text"](**given).to_dict()
    assert counted({"text_config": given}) == counted(whole)
