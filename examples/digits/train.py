"""Trains the example CNN, and writes model.onnx and its samples beside this file.

Needs torch, onnx and scikit-learn; tritongen itself does not. The images are the UCI "Optical Recognition of
Handwritten Digits" set by E. Alpaydin and C. Kaynak (CC BY 4.0), as scikit-learn ships it.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

HERE = Path(__file__).parent
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )


def train(model, images, labels):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    for _ in range(40):
        for rows in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        schedule.step()
    model.eval()


def main():
    torch.manual_seed(0)
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.images))
    images, labels = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    held_out, seen = slice(0, 600), slice(600, None)

    model = network()
    train(model, torch.from_numpy(images[seen]), torch.from_numpy(labels[seen]))
    predicted = model(torch.from_numpy(images[held_out])).argmax(1).numpy()
    print(f"held-out accuracy: {(predicted == labels[held_out]).mean():.2%}")

    torch.onnx.export(
        model,
        torch.from_numpy(images[:1]),
        HERE / "model.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    np.savez_compressed(HERE / "samples.npz", image=images[held_out], labels=labels[held_out])
    np.savez_compressed(HERE / "calibration.npz", image=images[seen][:256])
    (HERE / "labels.txt").write_text("".join(f"{name}\n" for name in NAMES))


if __name__ == "__main__":
    main()
