# DeepSpeed's Ulysses on 4 GPUs, with ZeRO-3, for a Trainer script that calls attach. Needs accelerate 1.12.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 4
deepspeed_config:
  deepspeed_config_file: configs/deepspeed/zero3.json
parallelism_config:
  parallelism_config_dp_replicate_size: 1
  parallelism_config_dp_shard_size: 1
  parallelism_config_tp_size: 1
  parallelism_config_cp_size: 1
  parallelism_config_sp_size: 4
  parallelism_config_sp_backend: deepspeed
  parallelism_config_sp_seq_length_is_variable: true
  parallelism_config_sp_attn_implementation: sdpa
use_cpu: false
