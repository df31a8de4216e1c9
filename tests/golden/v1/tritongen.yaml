schema: 1
output: repository
triton: 25.06
concurrency: 1
bench: {max_seconds: 0.3, max_p99_ms: 5000}

models:
  net:
    source: model.onnx
    labels: labels.txt
    data: samples.npz
    shapes: {x: "1x4:2x4:4x4"}
    metrics: [{kind: top_k, k: 1, max_drop: 0.1}]
    config: {parameters: {owner: {string_value: team}}}
    variants:
      onnx: {backend: onnxruntime, precision: int8, calibration: samples.npz, quantization: {method: percentile}}
      rtx: {backend: tensorrt_rtx, arch: [A10, 8.9], builder: {workspace_mb: 64}, expect: {precision_share: 0.5}}
