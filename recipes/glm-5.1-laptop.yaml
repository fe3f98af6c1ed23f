# GLM-5.1, with an indexer on every layer, at a sixteenth of its width.
extends: glm-5.2-laptop
model: {config: glm-5.1, num_hidden_layers: 4}
