# Several machines that share --output_dir. slurm.sh gives each its rank and the first one's address.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 4
num_processes: 32
rdzv_backend: static
same_network: true
