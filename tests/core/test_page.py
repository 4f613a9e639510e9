from html.parser import HTMLParser

import pytest

from smartpad_plugin.trial.page import render_page

NAME = "<script>alert(1)</script>\"'&.yaml"


def comparison(losses):
    steps = [{"seconds": index + 1.0, "loss": loss} for index, loss in enumerate(losses)]
    run = {"seconds": 2, "real_tokens_per_second": 5, "padding_share": 0.5, "peak_memory_bytes": 9, "steps": steps}
    runs = [{**run, "name": name, "batching": None, "device": NAME} for name in ("stock", "smartpad")]
    summary = {"same_samples": True, "largest_loss_difference": 0.0}
    return {"config": NAME, "host": "axolotl", "runs": runs, "versions": {"trl": NAME}, **summary}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_and_nothing_is_fetched():
    page = Page(render_page(comparison([2.0, 1.5])))
    assert page.text.count(NAME) == 4
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}


@pytest.mark.parametrize(("losses", "curves"), [([2.0, None, 1.0], 4), ([0.0], 4), ([3.0, 3.0], 4), ([None], 0)])
def test_any_run_can_be_drawn(losses, curves):
    assert Page(render_page(comparison(losses))).tags.count("polyline") == curves
