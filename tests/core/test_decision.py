import pytest

from smartpad_plugin import ConfigError, Settings
from smartpad_plugin.planning.decision import Decision

AUTO = Decision(Settings())


@pytest.mark.parametrize(
    ("decision", "layout"),
    [
        (AUTO, "flatten"),
        (AUTO.without("why", "regroup"), "flatten"),
        (AUTO.without("why", "flatten"), "regroup"),
        (AUTO.without("why"), "host"),
        (Decision(Settings(), left_alone="why"), "host"),
    ],
)
def test_auto_takes_the_fastest_layout_and_says_why_not(decision, layout):
    assert decision.checked().layout == layout
    assert ("why" in decision.explain()[-1]) == (layout != "flatten")


def test_a_forced_layout_stops_only_if_it_is_not_exact():
    assert Decision(Settings(batching="flatten"), {"regroup": "no"}, "no").checked().layout == "flatten"
    with pytest.raises(ConfigError, match=r"batching: regroup.*the reason"):
        Decision(Settings(batching="regroup")).without("the reason", "regroup").checked()
