"""The model and the data that config.py names."""

import jax
import numpy as np
from flax import linen as nn
from kauldron import kd
from sklearn.datasets import load_digits


class Classifier(nn.Module):
    image: kd.kontext.Key
    features: int
    dropout: float = 0.1

    @nn.compact
    def __call__(self, image: jax.Array) -> dict[str, jax.Array]:
        hidden = nn.relu(nn.Dense(self.features)(image.reshape(len(image), -1)))
        return {"logits": nn.Dense(10)(kd.nn.Dropout(self.dropout)(hidden))}


def digits(split: str) -> list[dict[str, np.ndarray]]:
    """Handwritten digits by E. Alpaydin and C. Kaynak (UCI). Every fifth is held out."""
    data = load_digits()
    images = (data.images[..., None] / 16).astype(np.float32)
    return [
        {"image": images[i], "label": data.target[i : i + 1]}
        for i in range(len(images))
        if (i % 5 == 0) == (split == "eval")
    ]
