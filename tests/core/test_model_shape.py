import pytest

from smartpad_plugin.config.hub import Hub
from smartpad_plugin.config.model import read_shape


@pytest.mark.parametrize(
    ("config", "heads", "key"),
    [
        ({"num_attention_heads": 28}, 28, "num_attention_heads"),
        ({"n_head": 12}, 12, "n_head"),
        ({"n_heads": "16"}, 16, "n_heads"),
        (
            {"vision_config": {"num_attention_heads": 16}, "text_config": {"num_attention_heads": 40}},
            40,
            "text_config.num_attention_heads",
        ),
        ({"thinker_config": {"text_config": {"n_head": 6}}}, 6, "thinker_config.text_config.n_head"),
    ],
)
def test_heads_are_found_and_so_is_where(model_folder, config, heads, key):
    shape = read_shape(model_folder(**config), Hub())
    assert shape.heads == heads
    assert shape.source.startswith(f"{key} in ")


@pytest.mark.parametrize(
    "config", [{}, {"vision_config": {"num_attention_heads": 16}}, {"num_attention_heads": 0}, {"n_head": [4, 8]}]
)
def test_a_config_without_a_usable_count_says_so(model_folder, config):
    shape = read_shape(model_folder(**config), Hub())
    assert shape.heads is None
    assert "names no head count" in shape.source


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), ("{", "broken JSON"), ("[]", "not a JSON")])
def test_an_unreadable_config_gives_its_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "config.json").write_text(content)
    assert cause in read_shape(str(tmp_path), Hub()).source


def test_a_hub_model_is_read_from_the_cache(tmp_path):
    repo = tmp_path / "models--org--name"
    (repo / "snapshots" / "abc").mkdir(parents=True)
    (repo / "snapshots" / "abc" / "config.json").write_text('{"num_attention_heads": 9}')
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("abc")
    assert read_shape("org/name", Hub(cache_dir=str(tmp_path))).heads == 9
    assert "Hub" in read_shape("org/other", Hub(cache_dir=str(tmp_path), download=False)).source


def test_only_a_position_table_limits_the_length(model_folder):
    assert read_shape(model_folder(model_type="gpt2", n_head=2, n_positions=100), Hub()).learned_positions == 100
    rotary = model_folder(model_type="llama", num_attention_heads=2, max_position_embeddings=100)
    assert read_shape(rotary, Hub()).learned_positions is None
