"""Slips in a config that the hosts would pass over. tests/hosts has those that stop a training."""

import json

import pytest

from tests.core import test_cli
from tests.core.test_cli import HOSTS, invoke, planned, refusal

write = test_cli.write
PLUGIN = "smartpad_axolotl.SmartPadPlugin"


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    ("key", "right"),
    [
        *(
            (key, "`smartpad: {memory_limit: ...}`")
            for key in ("memory_limit", "smartpad.memory_limit", "Memory-Limit", "memory_limt")
        ),
        ("fused_ops", "`smartpad: {fused_ops: ...}`"),
        *(
            (key, "Did you mean `smartpad`?")
            for key in ("smartpadd", "smart_pad", "SmartPad", "smart-pad", "smartpda", "smartpad_config")
        ),
        ("pad_to_multiple", "Did you mean `pad_to_multiple_of`?"),
    ],
)
def test_a_key_that_is_misplaced_or_misspelled_is_named_with_the_right_one(write, host, key, right):
    message = refusal(write(host, **{key: {"strict": True}}))
    assert f"`{key}`" in message
    assert right in message


def test_a_key_that_may_be_another_programs_only_gets_a_warning(write):
    assert "`batching` does nothing at the top level" in planned(write("axolotl", batching="host"))["warnings"][0]
    assert (
        planned(write("axolotl", strict=False, smartpad={}, smartpad_defaults={}, pad_to_sequence_len=False))[
            "warnings"
        ]
        == []
    )


@pytest.mark.parametrize(
    "name",
    ["smartpad_axolotl.SmartpadPlugin", "smartpad_axolotl.smartpadplugin", "smartpad.SmartPadPlugin", "smartpad"],
)
def test_a_misspelled_plugin_is_named(write, name):
    assert f"`{name}`, which does not exist. Write `{PLUGIN}`" in refusal(write("axolotl", plugins=["a.B", name]))


@pytest.mark.parametrize("name", [PLUGIN.replace(".", ":"), "smartpad_axolotl.plugin.SmartPadPlugin"])
def test_its_other_names_are_no_slips(write, name):
    assert planned(write("axolotl", plugins=[name, "axolotl.integrations.liger.LigerPlugin"]))["warnings"] == []


@pytest.mark.parametrize(
    ("host", "word", "warning"),
    [
        ("llamafactory", "stage=stf", "`stage: stf` is not one that smartpad knows. Did you mean `sft`?"),
        ("llamafactory", "stage=DPO", "Did you mean `dpo`?"),
        ("axolotl", "rl=dop", "`rl: dop` is not one that smartpad knows. Did you mean `dpo`?"),
        ("axolotl", "rl=zzz", "Known: dpo, ipo"),
        ("llamafactory", "cutof_len=9", "`cutof_len` changes nothing in this plan. Did you mean `cutoff_len`?"),
        ("llamafactory", "lora_rnak=64", "Did you mean `lora_rank`?"),
        ("axolotl", "sequence_length=9", "Did you mean `sequence_len`?"),
        ("llamafactory", "per_device_eval_batch_size=2", None),
        ("llamafactory", "learning_rate=1e-4", None),
        ("axolotl", "cutoff_len=9", "Did you mean `sequence_len`?"),
        ("llamafactory", "lora_r=64", "Did you mean `lora_rank`?"),
        ("axolotl", "eager_attention=true", None),
        ("axolotl", "sequence_len=9", None),
    ],
)
def test_a_near_miss_gets_a_warning(write, host, word, warning):
    found = json.loads(invoke(write(host), word, "--json").stdout)["warnings"]
    assert [warning in line for line in found] == ([True] if warning else [])
