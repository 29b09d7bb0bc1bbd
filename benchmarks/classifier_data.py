"""Writes the data on which docs/results.md measures the two classifier recipes.

    python -m benchmarks.classifier_data tweets tweets_GroundTruth.txt tweets.csv
    python -m benchmarks.classifier_data clothes /usr/share/datasets/fashion-mnist clothes

Each also prints the test accuracy of a logistic regression, as the figure to beat.
"""

import csv
import sys
from pathlib import Path

from PIL import Image
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline


def tweets(ratings: Path, output: Path) -> float:
    from starter.data.labelled_text import labelled_text

    with output.open("x", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for line in ratings.read_text("utf-8").rstrip().split("\n"):
            _, rating, text = line.split("\t", 2)
            side = "positive" if float(rating) > 0 else "negative"
            writer.writerow([text, side if abs(float(rating)) > 0.5 else "neutral"])
    sets = labelled_text(str(output), "distilbert/distilbert-base-uncased").sets
    train, test = (
        [[example[key] for example in sets[name]] for key in ("text", "label")]
        for name in ("train", "test")
    )
    return make_pipeline(TfidfVectorizer(), LogisticRegression(C=10)).fit(*train).score(*test)


def clothes(idx_files: Path, output: Path) -> float:
    from starter.data.fashion_mnist import fashion_mnist

    data = fashion_mnist(str(idx_files))
    names = [name.replace("/", " or ") for name in data.class_names or ()]
    sets = {"train": data.train[:5000], "val": data.train[5000:6000], "test": data.eval[:2000]}
    for part, arrays in sets.items():
        for index, (pixels, label) in enumerate(zip(*arrays.values(), strict=True)):
            (folder := output / part / names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.reshape(28, 28)).save(folder / f"{index}.png")
    train, test = (
        (sets[name]["inputs"].reshape(-1, 784) / 255, sets[name]["label"])
        for name in ("train", "test")
    )
    return LogisticRegression(C=0.1, max_iter=300).fit(*train).score(*test)


if __name__ == "__main__":
    kind, source, target = sys.argv[1:]
    accuracy = {"tweets": tweets, "clothes": clothes}[kind](Path(source), Path(target))
    print(f"A logistic regression has a test accuracy of {accuracy:.4f}.")
