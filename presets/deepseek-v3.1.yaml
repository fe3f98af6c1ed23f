# DeepSeek-V3.1 has the shape of DeepSeek-V3.
extends: deepseek-v3
