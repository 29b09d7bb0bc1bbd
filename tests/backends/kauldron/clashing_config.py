"""The sample config, with metrics under the names that trainkeel logs itself."""

from kauldron import konfig

from tests.backends.kauldron import sample_config

with konfig.imports():
    from kauldron import kd


def get_config():
    cfg = sample_config.get_config()
    for name in ("loss", "lr", "examples"):
        cfg.train_metrics[name] = kd.metrics.Accuracy(logits="preds.logits", labels="batch.label")
    return cfg
