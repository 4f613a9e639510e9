import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin import ConfigError, ModelShape, RunFacts, Settings, Sharding, make_plan
from smartpad_plugin.config.facts import HostLayout
from smartpad_plugin.models.attention.heads import assign_heads


@given(st.integers(1, 16), st.integers(1, 9), st.integers(2, 16))
def test_every_head_meets_its_own_keys_on_one_rank(kv_heads, group, degree):
    heads = kv_heads * group
    assigned = assign_heads(heads, kv_heads, degree)
    assert len(assigned.queries) - heads == -heads % degree
    assert assigned.queries[assigned.kept].tolist() == list(range(heads))
    for queries, keys in zip(np.split(assigned.queries, degree), np.split(assigned.keys, degree), strict=True):
        assert keys.repeat(assigned.group).tolist() == (queries // group).tolist()


def test_qwens_28_heads_need_one_kv_head_on_each_of_8_ranks():
    assert assign_heads(28, 4, 8).keys.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"world_size": 6}, "a world size of 6"),
        ({"stage": "kto"}, "KTO"),
        ({"model": ModelShape(heads=8, text={"model_type": "jamba"})}, "recurrent layers"),
        ({"host_layout": HostLayout.SHIFT_ATTN}, "`shift_attn`"),
        ({"compiled": True}, "compiled"),
        ({"sharding": Sharding(ring=4, engine="none")}, "names a ring"),
    ],
)
def test_what_cannot_be_sharded_is_warned_of_or_stops_under_strict(facts, reason):
    usual = {"sharding": Sharding(4, engine="none"), "model": ModelShape(heads=14, kv_heads=2), "world_size": 8}
    assert make_plan(RunFacts(**usual), Settings(strict=True)).warnings == ()
    (warning,) = make_plan(RunFacts(**usual | facts), Settings()).warnings
    assert "does not shard sequences" in warning
    assert reason in warning
    with pytest.raises(ConfigError, match=reason):
        make_plan(RunFacts(**usual | facts), Settings(strict=True))
