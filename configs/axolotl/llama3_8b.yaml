# Llama-3-8B: 32 heads give a multiple of 32.
#   axolotl train configs/axolotl/llama3_8b.yaml
base_model: meta-llama/Meta-Llama-3-8B-Instruct

plugins:
  - smartpad_axolotl.SmartPadPlugin
pad_to_multiple_of: auto

adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
datasets:
  - path: configs/data/sample.json
    ds_type: json
    type: alpaca
sequence_len: 2048
special_tokens:
  pad_token: <|end_of_text|>

output_dir: outputs/axolotl/llama3_8b
micro_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 1.0e-4
optimizer: adamw_torch
num_epochs: 1
logging_steps: 1
attn_implementation: sdpa
bf16: true
gradient_checkpointing: true
