# Full fine-tuning of GLM-5.1 on 192 GB200, with GLM-5.2's settings.
extends: glm-5.2-sft
model: {config: glm-5.1, weights: zai-org/GLM-5.1}
