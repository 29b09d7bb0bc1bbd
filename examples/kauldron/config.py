"""An ordinary Kauldron config: nothing here knows of trainkeel.

python train.py backend=kauldron backend.config=examples/kauldron/config.py
"""

from kauldron import konfig

with konfig.imports():
    import digits_parts
    import optax
    from kauldron import kd


def get_config() -> kd.train.Trainer:
    cfg = kd.train.Trainer()
    cfg.seed = 42
    cfg.num_train_steps = 600
    cfg.log_summaries_every = 200

    cfg.train_ds = kd.data.py.DataSource(
        digits_parts.digits("train"), shuffle=True, batch_size=128, num_workers=0
    )
    cfg.model = digits_parts.Classifier(image="batch.image", features=128)

    cfg.train_losses = {
        "xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(
            logits="preds.logits", labels="batch.label"
        )
    }
    cfg.train_metrics = {
        "accuracy": kd.metrics.Accuracy(logits="preds.logits", labels="batch.label")
    }
    cfg.train_summaries = {"digits": kd.summaries.ShowImages(images="batch.image", num_images=4)}

    cfg.schedules = {
        "learning_rate": optax.cosine_decay_schedule(
            init_value=0.01, decay_steps=cfg.ref.num_train_steps
        )
    }
    cfg.optimizer = optax.adamw(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.checkpointer = kd.ckpts.Checkpointer(save_interval_steps=100)

    cfg.evals = {
        "eval": kd.evals.Evaluator(
            run=kd.evals.EveryNSteps(200),
            ds=kd.data.py.DataSource(
                digits_parts.digits("eval"),
                shuffle=False,
                num_epochs=1,
                batch_size=128,
                num_workers=0,
            ),
        )
    }
    return cfg
