"""A made-up table with categories, gaps, a number to predict and a class."""

import numpy as np
import pandas as pd


def houses(rows):
    rng = np.random.default_rng(0)
    area, age = rng.lognormal(4.5, 0.4, rows), rng.integers(0, 90, rows).astype(float)
    district, garden = rng.integers(4, size=rows), rng.integers(2, size=rows)
    price = area * np.array([2000, 3500, 2600, 4400])[district] * (1 - age / 300) + garden * 4e4
    frame = pd.DataFrame({"area": area, "age": age})
    frame["district"] = np.array(["east", "north", "south", "west"])[district]
    frame["garden"] = np.array(["no", "yes"])[garden]
    frame = frame.mask(rng.random(frame.shape) < 0.04)
    frame["price"] = price * rng.normal(1, 0.05, rows)
    frame["sold"] = np.where(price * rng.normal(1, 0.15, rows) < 3e5, "soon", "late")
    return frame
