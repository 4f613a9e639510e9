# Three steps of a 135M model on the CPU.
#   llamafactory-cli train configs/llamafactory/cpu_quickstart.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
template: chatml

pad_to_multiple_of: auto

stage: sft
do_train: true
finetuning_type: full  # With LoRA the host keeps the weights in bf16, which most CPUs are slow at.
dataset_dir: configs/data
dataset: sample
cutoff_len: 512

output_dir: outputs/llamafactory/cpu_quickstart
overwrite_output_dir: true
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
learning_rate: 1.0e-5
max_steps: 3
logging_steps: 1
report_to: none
use_cpu: true
