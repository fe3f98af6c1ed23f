# Half a Google TPU7x chip, which JAX shows as one device.
memory_gib: 96
runtime_gib: 1.25 # MaxText can use the other 94.75 GiB
memory_gb_per_s: 3690
bf16_tflops: 1153.5
fp8_tflops: 2307
domain: 18432
scale_up_gb_per_s: 600
scale_out_gbit_per_s: 50
