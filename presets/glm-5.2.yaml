# GLM-5.2: a longer context, and one indexer for every four layers after the first three.
extends: glm-5
rope_theta: 8000000
max_position_embeddings: 1048576
index_topk_freq: 4
index_skip_topk_offset: 3
