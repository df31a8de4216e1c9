"""Writes model.onnx, timm's ViT-Base/16 with seeded weights, and samples.npz, beside this file. Needs timm."""

from pathlib import Path

import numpy as np
import timm
import torch

HERE = Path(__file__).parent
torch.manual_seed(0)
torch.onnx.export(
    timm.create_model("vit_base_patch16_224", pretrained=False).eval(),
    torch.randn(1, 3, 224, 224),
    HERE / "model.onnx",
    input_names=["image"],
    output_names=["logits"],
    dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
    opset_version=17,
    dynamo=False,
)
np.savez(HERE / "samples.npz", image=np.random.default_rng(0).standard_normal((96, 3, 224, 224), np.float32))
