# Qwen2.5-7B with Ulysses on 4 GPUs: 8 tokens on each of 4 ranks give 32.
#   axolotl train configs/axolotl/qwen2_5_7b_ulysses4.yaml
base_model: Qwen/Qwen2.5-7B-Instruct

plugins:
  - smartpad_axolotl.SmartPadPlugin
pad_to_multiple_of: auto
context_parallel:
  size: 4
  backend: ulysses

adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
datasets:
  - path: configs/data/sample.json
    ds_type: json
    type: alpaca
sequence_len: 16384

output_dir: outputs/axolotl/qwen2_5_7b_ulysses4
micro_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1.0e-4
optimizer: adamw_torch
num_epochs: 1
logging_steps: 1
attn_implementation: flash_attention_2
bf16: true
gradient_checkpointing: true
