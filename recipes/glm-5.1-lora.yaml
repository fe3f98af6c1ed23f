# LoRA on GLM-5.1's attention, on 192 GB200, with GLM-5.2's settings.
extends: glm-5.2-lora
model: {config: glm-5.1, weights: zai-org/GLM-5.1}
