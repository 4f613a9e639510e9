# Qwen2.5-7B in FP8: 28 heads, rounded up to a multiple of 16, give 32.
#   axolotl train configs/axolotl/qwen2_5_7b_fp8.yaml
base_model: Qwen/Qwen2.5-7B-Instruct

plugins:
  - smartpad_axolotl.SmartPadPlugin
pad_to_multiple_of: auto
fp8: true
fp8_config:
  recipe: tensorwise
torch_compile: true

datasets:
  - path: configs/data/sample.json
    ds_type: json
    type: alpaca
sequence_len: 2048

output_dir: outputs/axolotl/qwen2_5_7b_fp8
micro_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 1.0e-5
optimizer: adamw_torch
num_epochs: 1
logging_steps: 1
attn_implementation: sdpa
bf16: true
gradient_checkpointing: true
