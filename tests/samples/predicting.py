import numpy as np

from tests.samples.plain import Softmax
from tests.samples.sources import Blobs
from trainkeel.data import ArraySource, Data
from trainkeel.stats import Predictions


def blobs_or_file(predict_path=None):
    if predict_path:
        return Data(train=None, eval=ArraySource({"inputs": np.load(predict_path)}))
    return Data(Blobs(200), Blobs(50, seed=1), num_classes=4)


class Scores(Softmax):
    def eval_step(self, model, batch):
        scores, mask = batch["inputs"] @ model, batch["mask"]
        return super().eval_step(model, batch) | {
            "prediction": Predictions(scores, mask),
            "correct": Predictions(scores.argmax(1) == batch["label"], mask),
        }


class Peeking(Softmax):
    def eval_step(self, model, batch):
        return {"prediction": Predictions(batch["label"], batch["mask"])}
