# GLM-5.2's 50B benchmark proxy on 8 GB200, in MXFP8.
extends: glm-5.2-50b
precision: mxfp8
mxfp8: {head: true}
