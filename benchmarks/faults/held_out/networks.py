"""The six held-out networks, each with the loss that it is trained by. Needs torch."""

import torch
from torch import nn
from torch.nn import functional

from .generators import BANDS, HISTORY, HORIZON, MERCHANTS, QUANTILES, SIDE, TAGS, TOKENS, VOCABULARY, WORDS


class Forecaster(nn.Module):
    """Forecasts three quantiles of each step with dilated convolutions. It scales each series by its own mean."""

    outputs = ("prediction_outputs",)

    def __init__(self):
        super().__init__()
        layers = [nn.Conv1d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv1d(8, 8, 3, padding=4, dilation=4), nn.ReLU()]
        self.body = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * HISTORY, 48))
        self.head = nn.Sequential(nn.Linear(48 + HORIZON, 64), nn.ReLU(), nn.Linear(64, HORIZON * 3))

    def forward(self, past, promotions):
        level = past.mean(1, keepdim=True)
        state = self.body((past / level - 1)[:, None])
        return (self.head(torch.cat([state, promotions], 1)).reshape(-1, HORIZON, 3) + 1) * level[..., None]

    def loss(self, inputs, futures):
        errors = (futures[..., :1] - self(*inputs)) / inputs[0].mean(1)[:, None, None]
        return (errors * (torch.tensor(QUANTILES) - (errors < 0).float())).mean()


class Fraud(nn.Module):
    """Gives a payment's chance of fraud, from raw features and an embedding of the merchant."""

    outputs = ("dense_3",)

    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.linspace(4, 0, 12))
        self.merchants = nn.Embedding(MERCHANTS, 4)
        nn.init.normal_(self.merchants.weight, std=0.1)
        self.body = nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 1))

    def forward(self, features, merchant):
        return self.body(torch.cat([(features.log() - self.means) / 0.7, self.merchants(merchant)], 1)).sigmoid()

    def loss(self, inputs, chances):
        return functional.binary_cross_entropy(self(*inputs), torch.bernoulli(chances))


class Tagger(nn.Module):
    """Gives a logit for each tag, from one transformer block and the mean over the real tokens."""

    outputs = ("logits",)

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, 32), nn.Parameter(0.1 * torch.randn(TOKENS, 32))
        nn.init.normal_(self.words.weight, std=0.1)
        self.query, self.key, self.value, self.mix = (nn.Linear(32, 32) for _ in range(4))
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(2))
        self.feed = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
        self.head = nn.Linear(32, TAGS)

    def forward(self, ids, mask):
        x, mask = self.words(ids) + self.positions, mask.float()
        parts = (layer(x).reshape(-1, TOKENS, 2, 16).transpose(1, 2) for layer in (self.query, self.key, self.value))
        query, key, value = parts
        attention = (query @ key.transpose(2, 3) / 4 + (1 - mask[:, None, None]) * -10000).softmax(-1)
        x = self.norms[0](x + self.mix((attention @ value).transpose(1, 2).reshape(-1, TOKENS, 32)))
        x = self.norms[1](x + self.feed(x))
        return self.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def loss(self, inputs, chances):
        return functional.binary_cross_entropy_with_logits(self(*inputs), torch.bernoulli(chances))


class Pose(nn.Module):
    """Finds three joints in pixels, as the means of heat maps, and the chance that the arm holds something."""

    outputs = ("keypoints", "output1")

    def __init__(self):
        super().__init__()
        first = [nn.Conv2d(3, 12, 4, 2, 1), nn.BatchNorm2d(12), nn.SiLU()]
        self.body = nn.Sequential(*first, nn.Conv2d(12, 12, 3, 1, 1), nn.BatchNorm2d(12), nn.ReLU())
        self.maps, self.holds = nn.Conv2d(12, 3, 1), nn.Linear(12, 1)
        self.register_buffer("cells", torch.arange(0.5, SIDE, 2))

    def forward(self, images):
        features = self.body(images)
        maps = self.maps(features).reshape(-1, 3, len(self.cells) ** 2).softmax(-1).reshape(-1, 3, SIDE // 2, SIDE // 2)
        joints = torch.stack([(maps.sum(axis) * self.cells).sum(-1) for axis in (2, 3)], -1)
        return joints, self.holds(features.amax((2, 3))).sigmoid()

    def loss(self, inputs, joints, holds):
        found, chances = self(*inputs)
        return functional.l1_loss(found, joints) + functional.binary_cross_entropy(chances, holds)


class Spotter(nn.Module):
    """Names the three likeliest of 60 spoken words, with a convolution and a GRU."""

    outputs = ("values", "indices")

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(BANDS, 24, 5, 2, 2), nn.BatchNorm1d(24), nn.ReLU())
        self.memory, self.head = nn.GRU(24, 40), nn.Linear(40, WORDS)

    def logits(self, signal):
        return self.head(self.memory(self.front(signal).permute(2, 0, 1))[1][0])

    def forward(self, signal):
        return tuple(self.logits(signal).softmax(1).topk(3))

    def loss(self, inputs, chances):
        return functional.cross_entropy(self.logits(*inputs), torch.multinomial(chances, 1)[:, 0])


class Denoiser(nn.Module):
    """Estimates a patch's noise at half the size, and subtracts it. The channel is last, as in TensorFlow."""

    outputs = ("Identity:0",)

    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(1, 16, 4, 2, 1), nn.PReLU(16), nn.Conv2d(16, 16, 3, 1, 1), nn.PReLU(16)]
        self.body = nn.Sequential(*layers, nn.Conv2d(16, 4, 3, 1, 1), nn.PixelShuffle(2))

    def forward(self, images):
        return (images - self.body(images.permute(0, 3, 1, 2) - 0.5).permute(0, 2, 3, 1)).clamp(0, 1)

    def loss(self, inputs, clean):
        return 100 * functional.mse_loss(self(*inputs), clean)
