# A small CNN that reads 8x8 digits. train.py makes the model and its samples.
schema: 1
output: ../../model_repos/digits

models:
  digits:
    source: model.onnx
    labels: labels.txt
    data: samples.npz
    max_batch_size: 32
    variants:
      onnx:
        backend: onnxruntime
      rtx:
        backend: tensorrt_rtx
        arch: [A100, A10, L4, RTX 5090]
