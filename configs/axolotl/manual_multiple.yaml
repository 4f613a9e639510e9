# A multiple set by hand is used exactly.
#   axolotl train configs/axolotl/manual_multiple.yaml
base_model: Qwen/Qwen2.5-7B-Instruct

plugins:
  - smartpad_axolotl.SmartPadPlugin
pad_to_multiple_of: 64

adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
datasets:
  - path: configs/data/sample.json
    ds_type: json
    type: alpaca
sequence_len: 2048

output_dir: outputs/axolotl/manual_multiple
micro_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 1.0e-4
optimizer: adamw_torch
num_epochs: 1
logging_steps: 1
attn_implementation: sdpa
bf16: true
gradient_checkpointing: true
