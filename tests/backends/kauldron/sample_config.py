"""A Kauldron config with parts that can't all keep trainkeel's promises."""

from kauldron import konfig

with konfig.imports():
    import optax
    from kauldron import kd

    from tests.backends.kauldron import parts


def get_config(variant=""):
    cfg = kd.train.Trainer(seed=3, num_train_steps=500, log_metrics_every=4, log_summaries_every=4)
    cfg.train_ds = kd.data.InMemoryPipeline(loader=parts.loader(200), batch_size=16, shuffle=True)
    cfg.model = parts.Net()
    if variant == "nnx":
        cfg.model = parts.NnxNet()
        cfg.train_ds = parts.grain(200, 16, shuffle=True, num_epochs=None)
    keys = {"logits": "preds.logits", "labels": "batch.label"}
    cfg.train_losses = {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**keys)}
    # trainkeel logs a value called lr too.
    cfg.train_metrics = {name: kd.metrics.Accuracy(**keys) for name in ("accuracy", "lr")}
    cfg.exporter = parts.Exporter()
    cfg.train_summaries = {"seen": parts.Seen()}
    cfg.schedules = {"learning_rate": optax.linear_schedule(0.05, 0.0, cfg.ref.num_train_steps)}
    cfg.optimizer = optax.adam(cfg.ref.schedules["learning_rate"])
    cfg.checkpointer = kd.ckpts.Checkpointer(save_interval_steps=5)
    cfg.evals = {
        "eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(10), ds=parts.grain(103, 16)),
        "weights": parts.Norm(run=kd.evals.EveryNSteps(8)),
    }
    return cfg
