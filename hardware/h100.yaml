# NVIDIA H100 SXM, on boards of 8.
family: hopper
memory_gib: 79.64 # nvidia-smi shows 81,559 MiB
memory_gb_per_s: 3350
bf16_tflops: 989
fp8_tflops: 1979
tera_exps_per_s: 4.5
domain: 8
scale_up_gb_per_s: 900
scale_out_gbit_per_s: 400
