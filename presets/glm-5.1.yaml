# GLM-5.1 has the shape of GLM-5.
extends: glm-5
