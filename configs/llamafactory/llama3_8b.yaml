# Llama-3-8B: 32 heads give a multiple of 32.
#   llamafactory-cli train configs/llamafactory/llama3_8b.yaml
model_name_or_path: meta-llama/Meta-Llama-3-8B-Instruct
template: llama3

pad_to_multiple_of: auto

stage: sft
do_train: true
finetuning_type: lora
dataset_dir: configs/data
dataset: sample
cutoff_len: 2048

output_dir: outputs/llamafactory/llama3_8b
overwrite_output_dir: true
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 1.0e-4
num_train_epochs: 1
logging_steps: 1
report_to: none
bf16: true
