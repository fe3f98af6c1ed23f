# One GPU of an NVIDIA GB300 NVL72.
family: blackwell
memory_gib: 277.54 # nvidia-smi shows 284,208 MiB
memory_gb_per_s: 8000
bf16_tflops: 2500
fp8_tflops: 5000
tera_exps_per_s: 10.7
domain: 72
node: 4
scale_up_gb_per_s: 1800
scale_out_gbit_per_s: 800
