# NVIDIA H800: an H100 with less NVLink.
# Its FP8 peak is taken to be the H100's.
extends: h100
scale_up_gb_per_s: 400
