# A multiple set by hand is used exactly.
#   llamafactory-cli train configs/llamafactory/manual_multiple.yaml
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
template: qwen

pad_to_multiple_of: 64

stage: sft
do_train: true
finetuning_type: lora
dataset_dir: configs/data
dataset: sample
cutoff_len: 2048

output_dir: outputs/llamafactory/manual_multiple
overwrite_output_dir: true
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 1.0e-4
num_train_epochs: 1
logging_steps: 1
report_to: none
bf16: true
