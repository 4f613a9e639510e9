# FP8 by TorchAO, which needs a multiple of 16.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: fp8
fp8_config:
  backend: AO
use_cpu: false
