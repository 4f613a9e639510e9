# FP8 by Transformer Engine with delayed scaling, which needs a multiple of 16 to train.
# It suits full tuning without tied embeddings or gradient checkpointing. Otherwise use fp8_torchao.yaml.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: fp8
fp8_config:
  backend: TE
use_cpu: false
