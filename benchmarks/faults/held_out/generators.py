"""Makes the samples of the held-out models, and the truth that they are trained on and scored by.

Each function takes a count and a seed, and returns the model's inputs and the truth. What a model has to learn is the
same for every seed. Where labels are noisy, the truth is their probabilities, so that a score has no label noise.
"""

from pathlib import Path

import numpy as np

MODELS = Path(__file__).with_name("models")
HISTORY, HORIZON, QUANTILES = 48, 12, (0.1, 0.5, 0.9)
MERCHANTS = 300
VOCABULARY, TOKENS, TAGS = 400, 24, 16
SIDE = 24
WORDS, BANDS, FRAMES = 60, 16, 24
PATCH = 16


def _floats(array):
    return np.ascontiguousarray(array, np.float32)


def _sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def sales(count, seed):
    """Makes seasonal sales of small and large shops, with promotions. The truth is 16 possible futures of each."""
    random, steps = np.random.RandomState(seed), np.arange(HISTORY + HORIZON)
    phase = 2 * np.pi * (steps / 12 + random.rand(count, 1))
    season = random.uniform(0.1, 0.5, (count, 1)) * (np.sin(phase) + 0.4 * np.sin(2 * phase + 1))
    promoted = random.rand(count, HORIZON) < 0.1
    mean = np.exp(4 + 0.8 * random.randn(count, 1) + season + 0.004 * random.randn(count, 1) * steps)
    past = mean[:, :HISTORY] * np.exp(0.1 * random.randn(count, HISTORY))
    futures = (mean[:, HISTORY:] * (1 + 0.5 * promoted))[..., None] * np.exp(0.1 * random.randn(count, HORIZON, 16))
    return {"past_values": _floats(past), "promotions": _floats(promoted)}, _floats(futures)


def payments(count, seed):
    """Makes card payments, of which a few in a hundred are fraud. The truth is each one's chance of that."""
    world, random = np.random.RandomState(100), np.random.RandomState(seed)
    risks, weights, hidden = world.randn(MERCHANTS), world.randn(12), random.randn(count, 12)
    popularity = 1 / (np.arange(MERCHANTS) + 20)
    merchants = random.choice(MERCHANTS, count, p=popularity / popularity.sum())
    pattern = 1.5 * np.maximum(hidden[:, 0], 0) * np.maximum(hidden[:, 1], 0) + 1.2 * np.abs(hidden[:, 2])
    chances = _sigmoid(-8.5 + pattern + 0.6 * hidden @ weights + 1.2 * risks[merchants])
    features = np.exp(0.7 * hidden + np.linspace(4, 0, 12))  # Amounts, counts and ratios, each in its own unit.
    return {"dense_features": _floats(features), "merchant_id": merchants.astype(np.int64)}, _floats(chances[:, None])


def tickets(count, seed):
    """Makes padded texts, whose first words count most. The truth is the chance of each tag."""
    world, random = np.random.RandomState(101), np.random.RandomState(seed)
    topic_of = world.randint(TAGS + 4, size=VOCABULARY)  # The last four topics are filler.
    evidence = (topic_of[:, None] == np.arange(TAGS)) * world.uniform(0.5, 1.5, (VOCABULARY, 1))
    words_of = np.stack([np.resize(np.flatnonzero(topic_of[1:] == topic) + 1, 32) for topic in range(TAGS + 4)])
    topics = np.take_along_axis(random.randint(TAGS + 4, size=(count, 4)), random.randint(4, size=(count, TOKENS)), 1)
    mask = (np.arange(TOKENS) < random.randint(6, TOKENS + 1, (count, 1))).astype(np.int64)
    ids = words_of[topics, random.randint(32, size=topics.shape)].astype(np.int64) * mask
    weights = mask * (0.3 + np.exp(-np.arange(TOKENS) / 4))
    shares = np.einsum("nt,ntk->nk", weights / weights.sum(1, keepdims=True), evidence[ids])
    return {"input_ids": ids, "attention_mask": mask}, _floats(_sigmoid(28 * shares - 6))


def arms(count, seed):
    """Makes pictures of a robot's arm. The truth is x and y of its three joints, and whether it holds something."""
    random = np.random.RandomState(seed)
    turns = np.cumsum(random.uniform([0, -1.5], [2 * np.pi, 1.5], (count, 2)), 1)
    links = np.exp(1j * turns) * [5, 4]
    base = random.uniform(9, 14, (count, 1)) + 1j * random.uniform(9, 14, (count, 1))
    joints, holds = np.cumsum(np.hstack([base, links]), 1), random.rand(count) < 0.3
    grid = np.arange(SIDE) + 1j * np.arange(SIDE)[:, None]

    def spot(centres, width):
        return np.exp(-(np.abs(grid - centres[:, None, None]) ** 2) / width)

    bones = sum(spot(joints[:, link] + part * links[:, link], 1) for link in (0, 1) for part in (0.25, 0.5, 0.75))
    tip = spot(joints[:, 2], 1.5) + holds[:, None, None] * 0.5 * spot(joints[:, 2], 6)
    colours = np.stack([spot(joints[:, 0], 4), 0.3 * bones + spot(joints[:, 1], 1.5), tip], 1)
    light = random.uniform(0.3, 0.7, (count, 1, 1, 1))
    images = (0.2 + light * colours + 0.06 * random.randn(*colours.shape)).clip(0, 1)
    return {"images": _floats(images)}, (_floats(np.stack([joints.real, joints.imag], -1)), _floats(holds[:, None]))


def utterances(count, seed):
    """Makes noisy spectrograms of words of three sounds. The truth is the chance of each word, by Bayes' rule."""
    world, random = np.random.RandomState(102), np.random.RandomState(seed)
    sounds = world.randn(6, BANDS)
    spellings = np.stack(np.unravel_index(world.permutation(6**3)[:WORDS], (6, 6, 6)), 1)
    words = sounds[spellings].repeat(6, 1).transpose(0, 2, 1)
    ways = np.stack([np.pad(words, ((0, 0), (0, 0), (start, 6 - start))) for start in range(7)], 1)
    ways, noise = ways.reshape(WORDS * 7, -1), 2.6
    heard = ways[random.randint(len(ways), size=count)] + noise * random.randn(count, BANDS * FRAMES)
    fits = (heard @ ways.T - np.square(ways).sum(1) / 2) / noise**2
    chances = np.exp(fits - fits.max(1, keepdims=True)).reshape(count, WORDS, 7).sum(2)
    return {"audio_signal": _floats(heard.reshape(count, BANDS, FRAMES))}, _floats(chances / chances.sum(1)[:, None])


def noisy(patches, seed):
    """Adds a sensor's noise to 8-bit patches of photographs, with the channel last. The truth is the clean ones."""
    clean = patches[..., None] / 255
    return {"input_1:0": _floats(clean + 0.1 * np.random.RandomState(seed).randn(*clean.shape))}, _floats(clean)
