import json
import logging
import os
import shutil
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import pytest
from hypothesis import settings

os.environ |= {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu"}
if not shutil.which("nvidia-smi"):  # Lets Liger's kernels run on a CPU.
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("SMARTPAD_DISABLE", None)

# Made before Axolotl is imported, which mutes the INFO lines of other libraries' later loggers.
LOGGERS = [logging.getLogger(f"{name}.smartpad") for name in ("llamafactory", "axolotl", "transformers")]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    """The Makefile deselects these, so that CI has no skip."""
    if item.get_closest_marker("sweep") and not os.environ.get("SMARTPAD_SWEEP"):
        pytest.skip("only in the sweep: set SMARTPAD_SWEEP=1")
    for host in ("axolotl", "llamafactory"):
        if item.get_closest_marker(f"only_{host}") and not find_spec(host):
            pytest.skip(f"needs {host}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A test may not be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def model_folder(tmp_path):
    """Makes a model folder that holds only a config."""

    def make(**config):
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    return make


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """A tiny model with 12 heads, and data. 43 rows make five full steps of 4 × 2, and a short one."""
    from types import SimpleNamespace

    from harness import data, models

    folder = tmp_path_factory.mktemp("assets")
    rows = data.instructions(43)
    labelled = [{**row, "label": index % 2 == 0} for index, row in enumerate(rows)]
    pairs = data.write(folder / "pairs.json", data.preferences(43))
    text = data.write(folder / "text.json", rows)
    others = {"kto": labelled, "orpo": data.dialogues(43)}
    others["grpo"] = [{"prompt": row["instruction"]} for row in rows]
    others["stream"] = [{"text": row["output"]} for row in rows]
    files = {stage: data.write(folder / f"{stage}.json", content) for stage, content in others.items()}
    return SimpleNamespace(
        model=models.save_model(folder / "model", rows),
        data={"sft": text, "pt": text, "dpo": pairs, "rm": pairs, **files},
    )


@pytest.fixture(scope="session")
def job(assets, tmp_path_factory):
    """Makes a job for the host of this environment."""
    from harness.hosts import HOST, Job

    if HOST == "axolotl":  # Importing it takes the handlers off its loggers, so that comes before a test adds any.
        import axolotl.cli.train  # noqa: F401

    @cache
    def vision_assets():
        from harness import families, vision

        folder = tmp_path_factory.mktemp("vision")
        return {
            "model": families.save_family(folder / "model", "qwen2_vl"),
            "data": vision.save_conversations(folder),
            "media": True,
        }

    def make(stage="sft", **options):
        defaults = {"model": assets.model, "data": assets.data.get(stage), "folder": tmp_path_factory.mktemp("job")}
        if stage == "vision":
            defaults |= vision_assets()
        return Job(stage=stage, **{**defaults, **options})

    return make


@pytest.fixture
def reference_kernels():
    from harness.families import on_reference_kernels

    with on_reference_kernels():
        yield


@pytest.fixture
def leak_state(monkeypatch, blind):
    """The control: a recurrent layer takes a flat row for one sample. `unnoticed` also blinds the probe."""

    def leak(unnoticed=False):
        monkeypatch.setattr("smartpad_plugin.models.runner.find_mixers", lambda *_: [])
        if unnoticed:
            blind("check_flat")

    return leak


@pytest.fixture
def said():
    """The messages that smartpad logs through a host's logger or through transformers', at any level."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(f"{record.levelname} {record.getMessage()}")
    levels = {logger: logger.level for logger in LOGGERS}
    for logger in LOGGERS:
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
    yield messages
    for logger, level in levels.items():
        logger.removeHandler(handler)
        logger.setLevel(level)


@pytest.fixture(autouse=True)
def own_errors():
    """An error in smartpad's own code fails the test, although the run goes on."""
    handler, errors = logging.Handler(logging.ERROR), []
    handler.emit = lambda record: errors.append(handler.format(record))
    for logger in LOGGERS:
        logger.addHandler(handler)
    yield errors
    for logger in LOGGERS:
        logger.removeHandler(handler)
    assert not errors, errors[0]


@pytest.fixture
def vouch(monkeypatch):
    """A plugin vouches for every model's `forward`, which leaves it to the probe."""
    from smartpad_plugin import hookimpl
    from smartpad_plugin.plugins import create_manager

    class Vouches:
        @hookimpl(wrapper=True)
        def smartpad_model_support(self):
            return replace((yield), known_forward=True)

    def with_plugin():
        manager = create_manager()
        manager.register(Vouches())
        return manager

    monkeypatch.setattr("smartpad_plugin.trainer.attach.create_manager", with_plugin)


@pytest.fixture
def blind(monkeypatch):
    """For controls: the named checks of the probe find nothing, and neither does its comparison of gradients."""

    def without(*checks):
        monkeypatch.setattr("smartpad_plugin.probe.rehearsal.Rehearsal.check", lambda *_: None)
        for check in checks:
            monkeypatch.setattr(f"smartpad_plugin.probe.model_checks.ModelChecks.{check}", lambda *_: None)

    return without


@pytest.fixture
def lose_boundaries(monkeypatch, blind):
    """The control: attention takes a flattened row for one sample. `unnoticed` also blinds the probe."""

    def lose(unnoticed=False):
        from smartpad_plugin.models.attention import interface as attention
        from smartpad_plugin.passes import spans as spans

        class Leaky(attention.SpanMask):
            def __init__(self, row, *rest):
                super().__init__(spans.Spans([row.total], 0, row.device), *rest)

        monkeypatch.setattr(attention, "SpanMask", Leaky)
        if unnoticed:
            blind("check_flat")

    return lose


@pytest.fixture
def join_branches(monkeypatch, blind):
    """The control: a branch takes the tokens before it in the row for its start, and so sees another branch."""

    def join(unnoticed=False):
        import numpy as np

        from smartpad_plugin.passes.spans import Spans

        build = Spans.__init__

        def build_joined(spans, *args):
            build(spans, *args)
            ends = zip(np.cumsum(spans.lengths), spans.key_lengths, strict=True)
            spans.keys = [np.arange(end - keys, end) for end, keys in ends][: len(spans.keys)]

        monkeypatch.setattr(Spans, "__init__", build_joined)
        if unnoticed:
            blind("check_shared")

    return join
