# GLM-4.6: GLM-4.5 with a longer context.
extends: glm-4.5
max_position_embeddings: 202752
