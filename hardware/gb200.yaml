# One GPU of an NVIDIA GB200 NVL72, with the network of Google's A4X.
family: blackwell
memory_gib: 185.03 # nvidia-smi shows 189,471 MiB
memory_gb_per_s: 8000
bf16_tflops: 2500
fp8_tflops: 5000
tera_exps_per_s: 5
domain: 72
node: 4
scale_up_gb_per_s: 1800
scale_out_gbit_per_s: 400
