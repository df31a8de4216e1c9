- id: tritongen-lint
  name: tritongen lint
  description: Find what Triton would refuse in a model repository
  entry: tritongen lint
  language: python
  args: [model_repository]
  pass_filenames: false
  files: (config\.pbtxt|\.onnx|\.plan|\.engine|model\.py|\.txt)$
