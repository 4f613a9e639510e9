"""Small hybrids and vision-language models with random weights, saved as the hosts load them."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers as tf

from .data import instructions
from .hosts import HOST
from .models import TINY, build_tokenizer
from .shrink import tiny_model

HYBRIDS = ("qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid", "jamba", "falcon_h1", "mamba2")
TEMPLATES = {"qwen3_5": "qwen3_vl_nothink", "qwen3_vl": "qwen3_vl_nothink", "qwen2_5_vl": "qwen2_vl"}
TEMPLATES |= {"qwen2_vl": "qwen2_vl", "gemma3": "gemma3", "gemma4": "gemma4n", "llava": "llava"}
"""LLaMA-Factory's, for each model that has a vision tower."""
CHAT_TEMPLATES = {family: "qwen2_vl" if family.startswith("qwen") else family for family in TEMPLATES}
"""Axolotl's."""

_TEXT = {**TINY, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_QWEN_MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TOWER = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_TOWER |= {"image_size": 56, "patch_size": 14}


def on_reference_kernels() -> AbstractContextManager[Any]:
    """Axolotl installs flash-linear-attention, which needs a GPU. transformers' reference code stands in."""
    return mock.patch("transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True, create=True)


def save_family(folder: Path, family: str, tokenizer: Any = None, **shape: Any) -> Path:
    """`shape` changes the language model of a family that has a vision tower. `tokenizer` gains its marks."""
    tokenizer = tokenizer or build_tokenizer((text for row in instructions(43) for text in row.values()), 380)
    torch.manual_seed(0)
    if family in HYBRIDS:
        model, processor = tiny_model(family), tokenizer
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    else:
        text = {**_TEXT, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **shape}
        config, processor = {"gemma3": _gemma3, "gemma4": _gemma4, "llava": _llava}.get(family, _qwen)(
            family, tokenizer, text
        )
        model = tf.AutoModelForImageTextToText.from_config(config)
    if family == "gemma3":  # It starts at zero, and no image would matter.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _qwen(family: str, tokenizer: Any, text: dict[str, Any]) -> tuple[Any, Any]:
    tokenizer.add_tokens(list(_QWEN_MARKS.values()), special_tokens=True)
    head, width = text["hidden_size"] // text["num_attention_heads"], text["hidden_size"]
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [head // 8, head // 8, head // 4]}
    text |= {"vocab_size": len(tokenizer), "rope_parameters": rope}
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": width}
    if family.startswith("qwen2"):
        kind = tf.Qwen2VLProcessor if family == "qwen2_vl" else tf.Qwen2_5_VLProcessor
        processor = kind(tf.Qwen2VLImageProcessor(), tokenizer, tf.Qwen2VLVideoProcessor())
        tower = {"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": width} if family == "qwen2_vl" else tower
    else:
        processor = tf.Qwen3VLProcessor(tf.Qwen2VLImageProcessor(patch_size=16), tokenizer, tf.Qwen3VLVideoProcessor())
        text["head_dim"] = head
    if family == "qwen3_vl":
        tower["deepstack_visual_indexes"] = [0]
    elif family == "qwen3_5":
        rope["partial_rotary_factor"] = 1.0
        heads, layers = text["num_attention_heads"], text["num_hidden_layers"]
        text |= {"layer_types": ["linear_attention"] * (layers - 1) + ["full_attention"]}
        text |= {"linear_key_head_dim": head, "linear_value_head_dim": head}
        text |= {"linear_num_key_heads": heads // 2, "linear_num_value_heads": heads}
    marks = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_MARKS.items()}
    return tf.AutoConfig.for_model(family, text_config=text, vision_config=tower, **marks), processor


def _gemma3(family: str, tokenizer: Any, text: dict[str, Any]) -> tuple[Any, Any]:
    marks = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer.add_tokens([*marks.values(), "<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(marks)
    text |= {"vocab_size": len(tokenizer), "head_dim": text["hidden_size"] // text["num_attention_heads"]}
    text |= {"layer_types": ["sliding_attention"] * (text["num_hidden_layers"] - 1) + ["full_attention"]}
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()}
    tower = {**_TOWER, "vision_use_head": False}
    config = tf.Gemma3Config(
        text_config={"sliding_window": 24, **text}, vision_config=tower, mm_tokens_per_image=4, **ids
    )
    images = tf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    return config, tf.Gemma3Processor(images, tokenizer, image_seq_length=4)


def _gemma4(family: str, tokenizer: Any, text: dict[str, Any]) -> tuple[Any, Any]:
    """With the audio tower of the small ones, and the attention of the large ones."""
    marks = {f"{name}_token": f"<|{name}|>" for name in ("image", "video", "audio")}
    marks |= {"boi_token": "<|image>", "eoi_token": "<image|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer.add_tokens([*marks.values(), "<|turn>", "<turn|>"], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(marks)
    head = text["hidden_size"] // text["num_attention_heads"]
    text |= {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer), "sliding_window": 24}
    text |= {"head_dim": head, "global_head_dim": head, "hidden_size_per_layer_input": 8}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "use_bidirectional_attention": "vision"}
    tower = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    vision = {**tower, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 4}
    vision |= {"pooling_kernel_size": 2, "position_embedding_size": 128}
    audio = {**tower, "output_proj_dims": 32} if HOST == "llamafactory" else None  # Axolotl's has no SDPA.
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items() if name != "eoa_token"}
    config = tf.Gemma4Config(text_config=text, vision_config=vision, audio_config=audio, **ids)
    images = tf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
    parts = tf.Gemma4AudioFeatureExtractor(), images, tokenizer, tf.Gemma4VideoProcessor()
    return config, tf.Gemma4Processor(*parts, tokenizer.chat_template)


def _llava(family: str, tokenizer: Any, text: dict[str, Any]) -> tuple[Any, Any]:
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**_TOWER),
        text_config=tf.LlamaConfig(**text, vocab_size=len(tokenizer)),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    images = tf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56})
    return config, tf.LlavaProcessor(images, tokenizer, 14, "default", num_additional_image_tokens=1)
