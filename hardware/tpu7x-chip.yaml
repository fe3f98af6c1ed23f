# A whole Google TPU7x chip, which JAX shows as two devices.
# The scale-up domain is a whole pod, whose chips are linked directly and not through a switch.
memory_gib: 192
runtime_gib: 2.5
memory_gb_per_s: 7380
bf16_tflops: 2307
fp8_tflops: 4614
domain: 9216
scale_up_gb_per_s: 1200
scale_out_gbit_per_s: 100
