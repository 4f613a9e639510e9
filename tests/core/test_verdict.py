"""What `smartpad plan` says first, for configs like the hosts' own examples."""

import json

import pytest
import yaml
from click.testing import CliRunner

from smartpad_plugin.cli.main import main

LLAMAFACTORY = {"do_train": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
LLAMAFACTORY |= {"disable_gradient_checkpointing": True}
CHECKPOINTED = {"disable_gradient_checkpointing": False}
PACKED = {"sample_packing": True, "gradient_checkpointing": True}
AXOLOTL = {"plugins": ["smartpad_axolotl.SmartPadPlugin"], "micro_batch_size": 2, "gradient_accumulation_steps": 4}
TEXT = {"model_type": "llama", "num_attention_heads": 32}
V1 = {"model": "Qwen/Qwen3-0.6B", "model_class": "llm", "train_dataset": "data.yaml"}
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}}


def with_tower(kind, **text):
    return {"model_type": kind, "text_config": {**TEXT, **text}, "vision_config": {"depth": 1}}


@pytest.fixture
def write(tmp_path, model_folder):
    def write_config(keys, model=TEXT, name="config.yaml"):
        key = "base_model" if "plugins" in keys else "model_name_or_path"
        (tmp_path / name).write_text(yaml.safe_dump(keys if keys is V1 else {key: model_folder(**model), **keys}))
        return str(tmp_path / name)

    return write_config


def plan(*words):
    return CliRunner().invoke(main, ["plan", *words], env={"COLUMNS": "80"}, catch_exceptions=False)


@pytest.mark.parametrize(
    ("keys", "model", "gains", "said"),
    [
        (LLAMAFACTORY, TEXT, "passes logits", "runs a step's 8 micro-batches in fewer passes"),
        (LLAMAFACTORY | {"stage": "dpo"}, TEXT, "padding passes prompts logits", "a pair's prompt once"),
        (LLAMAFACTORY | {"sequence_parallel_size": 2}, TEXT, "passes logits sharding", "over 2 ranks"),
        (
            LLAMAFACTORY | {"stage": "dpo"},
            with_tower("qwen3_5", model_type="qwen3_5_text"),
            "padding passes prompts logits",
            "",
        ),
        (
            LLAMAFACTORY | {"deepspeed": {"zero_optimization": {"stage": 3}}, "stage": "dpo"},
            TEXT | {"model_type": "lfm2"},
            "padding passes",
            "similar length",
        ),
        (LLAMAFACTORY, with_tower("mllama"), "", "towers of mllama"),
        (LLAMAFACTORY | {"stage": "pt"}, TEXT, "passes", ""),
        (
            LLAMAFACTORY | {"train_on_prompt": True, "gradient_accumulation_steps": 1},
            TEXT,
            "",
            "every token has a label",
        ),
        (LLAMAFACTORY | {"stage": "kto", "torch_compile": True}, TEXT, "", "new shape. Without `torch_compile`"),
        (LLAMAFACTORY | {"neftune_noise_alpha": 5, "smartpad": {"batching": "host"}}, TEXT, "", "Without `neftune"),
        (LLAMAFACTORY | {"smartpad": {"batching": "host"}}, TEXT, "", "Set `smartpad.batching: auto`"),
        (LLAMAFACTORY | CHECKPOINTED | {"stage": "kto", "use_unsloth": True}, TEXT, "", "Unsloth"),
        (AXOLOTL | {"smartpad": {"batching": "host"}}, TEXT, "multiple", "host's 64. It keeps the host's batches"),
        (LLAMAFACTORY | {"use_asft_loss": True, "per_device_train_batch_size": 2}, TEXT, "calls", "within each call"),
        (LLAMAFACTORY | {"stage": "kto"}, TEXT, "", "has no padding"),
        (
            LLAMAFACTORY | {"neftune_noise_alpha": 5},
            TEXT,
            "",
            "`neftune_noise_alpha` smartpad could remove the padding, but that changes",
        ),
        (LLAMAFACTORY, TEXT | {"output_router_logits": True}, "logits", ""),
        ({"adapter_name_or_path": "lora", "export_dir": "merged"}, TEXT, "", "does not train"),
        (LLAMAFACTORY | {"use_unsloth": True}, TEXT, "", "Unsloth (`use_unsloth`) is code"),
        (LLAMAFACTORY | {"trust_remote_code": True}, TEXT, "passes logits", ""),
        (LLAMAFACTORY | {"trust_remote_code": True}, TEXT | OWN_CODE, "", "in the model's repository"),
        (AXOLOTL, TEXT | OWN_CODE, "padding passes logits", ""),
        (
            LLAMAFACTORY | CHECKPOINTED,
            TEXT,
            "passes logits layers",
            "recomputes only the layers that memory requires, on a GPU",
        ),
        (LLAMAFACTORY | CHECKPOINTED | {"stage": "kto"}, TEXT, "layers", ""),
        (LLAMAFACTORY | CHECKPOINTED | {"use_unsloth_gc": True}, TEXT, "passes logits", ""),
        (LLAMAFACTORY | CHECKPOINTED, TEXT | {"output_router_logits": True}, "logits", ""),
        (
            LLAMAFACTORY | CHECKPOINTED | {"use_reentrant_gc": False},
            TEXT | {"output_router_logits": True},
            "logits layers",
            "",
        ),
        (AXOLOTL | PACKED, TEXT, "padding passes logits layers", "recomputes only"),
        (AXOLOTL | PACKED | {"smartpad": {"checkpointing": "host"}}, TEXT, "padding passes logits", "end of each pack"),
        (AXOLOTL | PACKED | {"activation_offloading": "legacy"}, TEXT, "padding passes logits", ""),
        (AXOLOTL | PACKED | {"torch_compile": True}, TEXT, "", ""),
        (V1, TEXT, "", "v1 engine"),
        (AXOLOTL, with_tower("mllama"), "padding passes logits", "removes the padding"),
        (
            AXOLOTL | {"processor_type": "AutoProcessor"},
            with_tower("gemma3"),
            "padding passes logits",
            "removes the padding",
        ),
        (AXOLOTL | {"attn_implementation": "flex_attention"}, TEXT, "padding passes logits", "similar length"),
        (AXOLOTL | {"sample_packing": True, "attn_implementation": "flex_attention"}, TEXT, "logits", ""),
        (AXOLOTL | {"pad_to_sequence_len": True, "micro_batch_size": 1}, TEXT, "padding passes logits", ""),
        (AXOLOTL | {"context_parallel_size": 2}, TEXT, "multiple", "`batch_flattening: true` removes the padding"),
        (AXOLOTL | {"rl": "grpo"}, TEXT, "calls", ""),
        (AXOLOTL | {"rl": "ebft"}, TEXT, "", "`smartpad.batching: flatten` removes the padding"),
        (AXOLOTL | {"neftune_noise_alpha": 5, "fp8": True}, TEXT, "", "still aligns batches to 16"),
    ],
)
def test_the_verdict_comes_first(write, keys, model, gains, said):
    path = write(keys, model)
    planned, shown = json.loads(plan(path, "--json").stdout), plan(path).stdout
    assert planned["host"] == ("axolotl" if "plugins" in keys else "llamafactory")
    assert planned["gains"] == gains.split()
    assert said in planned["verdict"]
    assert " ".join(shown.split()).startswith(planned["verdict"])
    assert ("Before its first step" in shown) == (planned["level"] != "none" or "logits" in gains)
    assert max(map(len, shown.splitlines())) <= 80


def test_a_model_that_cannot_be_read_is_promised_nothing(write, tmp_path):
    path = write(LLAMAFACTORY)
    assert plan(path, "model_name_or_path=/none").stdout.startswith("If this is a text model that it knows")
    assert "That is unsure for 2" in plan(path, path, "model_name_or_path=/none").stdout


def test_several_files_and_folders_get_a_line_each(write, tmp_path):
    first, second = write(LLAMAFACTORY, name="a=1.yaml"), write(AXOLOTL | {"neftune_noise_alpha": 5}, name="[b].yml")
    result = plan(first, second, "smartpad.skip_unlabelled=false")
    assert result.exit_code == 0
    assert result.stdout.splitlines()[:2] == [
        f"{first}: fewer passes.",
        f"{second}: no gain: `neftune_noise_alpha` makes the loss depend on the layout.",
    ]
    assert "1 of the 2 runs" in result.stdout
    (tmp_path / "launch.yaml").write_text("compute_environment: LOCAL_MACHINE")
    result = plan(str(tmp_path), "--json")
    assert [each.get("host") for each in json.loads(result.stdout)] == ["axolotl", "llamafactory", None]
    assert (result.exit_code, "--accelerate-config" in result.stdout) == (2, True)
    assert "holds no YAML file" in plan(str(tmp_path / "model")).stderr
    assert "missing.yaml: error: cannot read" in plan(first, "missing.yaml").stdout


@pytest.mark.parametrize(
    ("kind", "packages"),
    [("qwen3_5_text", "flash-linear-attention causal-conv1d"), ("lfm2", "causal-conv1d"), ("llama", None)],
)
def test_a_hybrid_without_its_kernels_is_told_what_to_install(write, kind, packages):
    warnings = json.loads(plan(write(LLAMAFACTORY, TEXT | {"model_type": kind}), "--json").stdout)["warnings"]
    assert [f"`pip install {packages}`" in warning for warning in warnings] == [True] * bool(packages)
