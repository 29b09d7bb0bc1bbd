"""Tiny stand-ins for the recipes' pretrained models, and data for them."""

import csv

import numpy as np

WORDS = ["good", "bad", "the", "food", "was", "very", ","]


def reviews(count, seed=0):
    """Texts of 1 to 12 words, one of which gives the label away."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        words = [*rng.choice(WORDS[2:], rng.integers(12)), WORDS[index % 2]]
        yield " ".join(rng.permutation(words)), ["liked", "=disliked"][index % 2]


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def tiny_distilbert(folder):
    import torch
    import transformers

    vocabulary = {
        w: i for i, w in enumerate(["[UNK]", "[CLS]", "[PAD]", "[SEP]", "[MASK]", *WORDS])
    }
    transformers.DistilBertTokenizer(vocab=vocabulary, model_max_length=128).save_pretrained(folder)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "pad_token_id": 2}
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=len(vocabulary), **sizes)
    transformers.DistilBertModel(config).save_pretrained(folder)
    return folder


def write_images(folder, count, seed=0, by_class=True):
    """Noisy squares of 16 pixels, in turn reddish and bluish. Returns each one's class by name."""
    from PIL import Image

    rng, classes = np.random.default_rng(seed), {}
    for index in range(count):
        kind, colour = [("red", (150, 0, 0)), ("blue", (0, 0, 150))][index % 2]
        name = f"{kind}/{index}.png" if by_class else f"{index}.png"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(100, size=(16, 16, 3)) + colour
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name)
        classes[name] = kind
    return classes


def body_and_head(num_classes):
    """With the name that a ResNet has for its head."""
    from collections import OrderedDict

    from torch import nn

    layers = {"flat": nn.Flatten(), "body": nn.Linear(48, 8), "fc": nn.Linear(8, num_classes)}
    return nn.Sequential(OrderedDict(layers))
