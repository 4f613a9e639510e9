# Qwen2.5-7B in FP8: 28 heads, rounded up to a multiple of 16, give 32.
#   llamafactory-cli train configs/llamafactory/qwen2_5_7b_fp8.yaml
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
template: qwen

pad_to_multiple_of: auto
fp8: true
fp8_backend: torchao
torch_compile: true  # FP8 is fast only in a compiled model.

stage: sft
do_train: true
finetuning_type: full
dataset_dir: configs/data
dataset: sample
cutoff_len: 2048

output_dir: outputs/llamafactory/qwen2_5_7b_fp8
overwrite_output_dir: true
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 1.0e-5
num_train_epochs: 1
logging_steps: 1
report_to: none
bf16: true
