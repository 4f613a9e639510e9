# Three steps of a 135M model on the CPU.
#   axolotl train configs/axolotl/cpu_quickstart.yaml --launcher python
base_model: HuggingFaceTB/SmolLM2-135M-Instruct

plugins:
  - smartpad_axolotl.SmartPadPlugin
pad_to_multiple_of: auto

adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
# These kernels are on by default and need a GPU.
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false
lora_embedding_kernel: false
datasets:
  - path: configs/data/sample.json
    ds_type: json
    type: alpaca
sequence_len: 512

output_dir: outputs/axolotl/cpu_quickstart
micro_batch_size: 4
gradient_accumulation_steps: 2
learning_rate: 1.0e-4
optimizer: adamw_torch
max_steps: 3
logging_steps: 1
attn_implementation: sdpa
bf16: false
tf32: false
