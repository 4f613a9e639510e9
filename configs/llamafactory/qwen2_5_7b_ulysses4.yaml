# Qwen2.5-7B with Ulysses on 4 GPUs: 8 tokens on each of 4 ranks give 32.
#   llamafactory-cli train configs/llamafactory/qwen2_5_7b_ulysses4.yaml
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
template: qwen

pad_to_multiple_of: auto
sequence_parallel_size: 4
sequence_parallel_mode: ulysses

stage: sft
do_train: true
finetuning_type: lora
dataset_dir: configs/data
dataset: sample
cutoff_len: 16384

output_dir: outputs/llamafactory/qwen2_5_7b_ulysses4
overwrite_output_dir: true
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 1.0e-4
num_train_epochs: 1
logging_steps: 1
report_to: none
bf16: true
