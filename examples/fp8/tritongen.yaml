# ViT-Base in FP8 against FP16. make_model.py writes the model and its samples.
schema: 1
output: ../../model_repos/fp8
backend: tensorrt_rtx

models:
  vit:
    source: model.onnx
    calibration: samples.npz
    shapes: {image: 1x3x224x224:32x3x224x224:32x3x224x224}
    concurrency: 2
    bench: {batch_size: 32, shared_memory: system}
    expect: {fused_attention: true}
    variants:
      fp16: {precision: fp16}
      fp8:
        precision: fp8
        bench: {baseline: fp16, min_speedup: 1.3}
        expect: {precision_share: 0.5}
