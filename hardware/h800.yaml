# NVIDIA H800: an H100 with less NVLink bandwidth.
# Its FP8 peak is assumed to equal the H100's.
extends: h100
scale_up_gb_per_s: 400
