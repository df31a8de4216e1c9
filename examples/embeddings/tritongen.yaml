backend: onnxruntime
models:
  minilm:
    source: https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx
    precision: fp16
ensembles:
  embed:
    data: sentences.txt
    steps:
      - tokenize: sentence-transformers/all-MiniLM-L6-v2
      - model: minilm
      - pool: mean
      - normalize
