# One pruned model, without Q/DQ and with it. make_model.py writes the model and its samples.
schema: 1
output: ../../model_repos/sparsity
backend: tensorrt_rtx

models:
  pruned:
    source: model.onnx
    precision: [fp16, int8]
    calibration: samples.npz
    shapes: {x: 1x128x1024:32x128x1024:32x128x1024}
    concurrency: 2
    builder: {sparsity: true}
    expect: {sparse_kernels: true}
