"""The sizes of the tiny models: rules over the names in a config, and what single types need besides."""

from typing import Any

VOCABULARY = 128
BOS, PAD, EOS = 0, 1, 2
OTHER_SPECIAL = 3
LONGEST = 77
"""Tokens in the longest sample. It is no multiple of 8, and exceeds linear attention's fixed chunks of 64."""
WINDOW = 20
CHUNK = 8
ROTARY_POSITIONS = 120
"""More than a sample has, and fewer than a flattened row."""
WEIGHT_SCALE = 0.1
"""Large weights make attention matter, so that a leak between samples shows."""

_HIDDEN, _HEADS, _HEAD = 64, 4, 16

LAYER_COUNTS = r"num_hidden_layers|n_layers?|(num_)?(en|de)coder_layers|num_layers|num_blocks|depth"
POSITION_TABLES = ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "max_target_positions")

ALWAYS: dict[str, Any] = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "is_decoder": True}

# These replace a number other than zero. The first pattern that matches the whole name wins.
BY_NAME: dict[str, float] = {
    r".*(dropout|pdrop|layerdrop|jitter).*": 0.0,
    r"initializer_range|init_std|embed_init_std": WEIGHT_SCALE,
    r"(.*_)?vocab_size(_.*)?": VOCABULARY,
    r".*_token_(id|index)": OTHER_SPECIAL,
    # Windows, chunks, top-k of keys and thresholds on the position.
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size|local_attention": WINDOW,
    r"index_topk|floor_scale|original_max_position_embeddings|rel_extent|(relative|position_bias)_max_distance": WINDOW,
    r"(mamba_)?chunk_size|(index_)?block_size|.*_attn_chunk_length|(position_bias_)?num_buckets": CHUNK,
    r"index_topk_blocks": 2,
    # Experts.
    r"num_experts_per_tok(en)?|moe_(top_?)?k": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"n_group|num_expert_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    # Recurrent layers, whose inner width is twice the model's.
    r"mamba_(n|num)_heads": 2 * _HEADS,
    r"(mamba_)?n_?groups": 1,
    r"mamba_d_state|(ssm_)?state_size|mamba_dt_rank|time_step_rank": 4,
    # Attention.
    r"(swa_)?num_key_value_heads|kv_n_heads|linear_num_key_heads": _HEADS // 2,
    r"(.*_)?(attention|n|num|value)_heads?": _HEADS,
    r"qk_(no|ro)pe_head_dim|rotary_dim": _HEAD // 2,
    r"(.*_)?head_?dim|attention_head_size|(mamba_)?d_head|dim_head|kv_channels|query_pre_attn_scalar": _HEAD,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input": 16,
    # Widths.
    r"(.*_)?intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|feed_forward_size|mlp_dim": 32,
    r"(.*_)?hidden_size(_global)?|d_model|n_embd|emb_dim|(.*_)?embedding_(size|dim)|.*_embed_(proj_)?dim": _HIDDEN,
    r"lru_width": _HIDDEN,
}

# Latent attention has a key for every head, and rotates only a part of it.
LATENT_ATTENTION = {"num_key_value_heads": _HEADS, "head_dim": _HEAD // 2}

_AFTER_PAD = {"max_position_embeddings": PAD + 1 + LONGEST}
"""These models count positions from the one after the pad id."""
_ROBERTAS = ("Camembert", "Data2VecText", "Roberta", "RobertaPreLayerNorm", "XLMRoberta", "XLMRobertaXL")
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}
_SLIDING = ["sliding_attention", "full_attention"]
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}

# By the name of the config's class without "Config", because some nested configs have no model type.
OVERRIDES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(_ROBERTAS, _AFTER_PAD),
    **{name: {"head_dim": _HEAD} for name in ("HunYuanDenseV1", "HunYuanMoEV1", "Ministral")},
    "Bamba": {"attn_layer_indices": [1]},
    "Blt": {"encoder_hash_byte_group_vocab": VOCABULARY},
    "CohereCompassText": {"layer_types": _SLIDING, "rope_parameters": dict.fromkeys(_SLIDING, _COMPASS_ROPE)},
    "DbrxAttention": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "DeepseekV2": _EXPERTS,
    "DeepseekV4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": CHUNK}},
    "Dots1": _EXPERTS,
    "FalconH1": {"mamba_d_ssm": 2 * _HIDDEN},
    "Gemma3nText": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": _SLIDING * 2,
        "intermediate_size": 32,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
    "GPTNeo": {"attention_types": [[["global", "local"], 1]]},
    "GraniteMoeHybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "InklingText": {"log_scaling_n_floor": WINDOW},
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "Lfm2": _CONVOLUTIONS,
    "Lfm2Moe": _CONVOLUTIONS,
    "Mamba2": {"num_heads": 2 * _HEADS},
    "MiniMaxM3VLText": {"layer_types": ["full_attention", "minimax_m3_sparse"]},
    "Nemotron": {"num_key_value_heads": _HEADS // 2},
    # Its predicting stream reads one position further.
    "ProphetNet": {"max_position_embeddings": PAD + 2 + LONGEST},
    "Qwen4ExpText": {
        "indexer_n_heads": _HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": _HEAD,
        "indexer_budget": WINDOW,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": VOCABULARY,
        "split_ngram_parts": 2,
    },
    "RecurrentGemma": {"block_types": ["recurrent", "attention"]},
    "Reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"], "hash_seed": 0},
    "xLSTM": {"hidden_size": 128, "embedding_dim": 128},
    "Xmod": {**_AFTER_PAD, "default_language": "en_XX"},
    # The hybrid layers share one transformer, so there must be two.
    "Zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 2 * _HIDDEN,
        "attention_head_dim": 2 * _HEAD,
    },
    "Zaya": {"num_experts_per_tok": 1},
}
