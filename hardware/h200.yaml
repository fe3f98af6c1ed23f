# NVIDIA H200 SXM, on boards of 8.
# The scale-out bandwidth is unconfirmed.
family: hopper
memory_gib: 140.4 # nvidia-smi shows 143,771 MiB
memory_gb_per_s: 4800
bf16_tflops: 989
fp8_tflops: 1979
tera_exps_per_s: 4.5
domain: 8
scale_up_gb_per_s: 900
scale_out_gbit_per_s: 400
