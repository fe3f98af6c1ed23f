# GLM-5.3 has the shape of GLM-5.2.
extends: glm-5.2
