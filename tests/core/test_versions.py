from smartpad_plugin.report.versions import NEWEST_TESTED, untested


def test_releases_that_begin_as_a_tested_one_pass_in_silence():
    assert untested({name: f"{version}.7+cu130" for name, version in NEWEST_TESTED.items()}) is None
    assert untested({"python": "9.9", "torch": "2.9.1"}) is None


def test_newer_ones_are_named_in_one_line():
    line = untested({"peft": "9.0.0.dev0", "torch": "2.100.0", "trl": "0.24.0"})
    assert "peft 9.0.0.dev0 (tested up to" in line
    assert "torch 2.100.0" in line
    assert "trl" not in line
    assert "\n" not in line
