# NVIDIA B200, on boards of 8.
family: blackwell
memory_gib: 179.06 # nvidia-smi shows 183,359 MiB
memory_gb_per_s: 7700
bf16_tflops: 2250
fp8_tflops: 4500
tera_exps_per_s: 5
domain: 8
scale_up_gb_per_s: 1800
scale_out_gbit_per_s: 400
