# GLM-4.7 has the shape of GLM-4.6.
extends: glm-4.6
