# NVIDIA B300, on boards of 8.
family: blackwell
memory_gib: 268.59 # nvidia-smi shows 275,040 MiB
memory_gb_per_s: 7700
bf16_tflops: 2250
fp8_tflops: 4500
tera_exps_per_s: 10.7
domain: 8
scale_up_gb_per_s: 1800
scale_out_gbit_per_s: 800
