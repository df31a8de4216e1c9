"""Real architectures from timm, exported to ONNX."""

import warnings


def export_trained(name, path):
    import timm

    return to_onnx(timm.create_model(name, pretrained=True), path)


def export(name, path):
    """With seeded weights, so nothing is downloaded."""
    import timm
    import torch

    torch.manual_seed(0)
    options = {"zero_init_last": False} if name.startswith("resnet") else {}
    model = timm.create_model(name, pretrained=False, **options)
    with torch.no_grad():  # Gives batch normalisation statistics that fit the weights, as training would.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
        for name, parameter in model.named_parameters():
            if name.endswith("bn3.weight"):
                parameter.fill_(0.2)  # Trained residual branches are small; at 1 they amplify any rounding.
        model.train()(torch.randn(16, 3, 224, 224))
    return to_onnx(model, path)


def to_onnx(model, path):
    """Any classifier of 224 x 224 images."""
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(),
            torch.randn(1, 3, 224, 224),
            path,
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
    return path
