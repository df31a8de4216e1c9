# The digits model for a fleet of three. In your own repository, this file is at the top.
schema: 1
triton: "25.06"
backend: tensorrt
arch: [T4, A10, L4]

models:
  digits:
    source: ../digits/model.onnx
    precision: fp16
    data: ../digits/samples.npz
