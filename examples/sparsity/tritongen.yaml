# One pruned network in INT8, without Q/DQ and with it. make_model.py writes the model and its samples.
schema: 1
output: ../../model_repos/sparsity
backend: tensorrt

models:
  pruned:
    source: model.onnx
    precision: int8
    calibration: calibration.npz
    data: samples.npz
    max_batch_size: 32
    concurrency: 2
    builder: {sparsity: true}
    expect: {sparse_kernels: 6}
    variants:
      implicit: {quantization: {mode: implicit}}
      qdq: {}
