"""What Kauldron alone makes of a config in 20 updates. Run by test_own_config.py."""

import json
import sys
from pathlib import Path

import numpy as np
from kauldron import kd

from tests.backends.kauldron import parts, sample_config
from trainkeel.backends.jax.runtime import named

cfg = sample_config.get_config()
cfg.workdir, cfg.num_train_steps, cfg.model.width = sys.argv[1], 20, 5
cfg.evals, cfg.checkpointer, cfg.log_metrics_every = {}, None, 1
trainer = kd.konfig.resolve(cfg)
trainer = trainer.replace(stop_after_steps=20, writer=parts.Recorder(), profiler=None)
state = trainer.train()[0]
np.savez(Path(sys.argv[1], "weights.npz"), **named({"params": state.params}))
rows = [[step, name, value.item()] for (_, step, name), value in trainer.writer.rows.items()]
Path(sys.argv[1], "rows.json").write_text(json.dumps(rows))
