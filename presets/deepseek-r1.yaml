# DeepSeek-R1 has the shape of DeepSeek-V3.
extends: deepseek-v3
