import json
import time

from trainkeel.loggers import Logger
from trainkeel.stats import Histogram


class Histograms(Logger):
    def start(self, run):
        self.path = run.folder / "histograms.json"

    def write(self, step, values):
        found = {k: v.value.tolist() for k, v in values.items() if isinstance(v, Histogram)}
        if found:
            self.path.write_text(json.dumps(found))


class Stalls(Logger):
    def write(self, step, values):
        time.sleep(1e6 if step > 10 else 0)


class Raises(Logger):
    def write(self, step, values):
        raise ConnectionError("the tracker is down")


def logger(name):
    return f"+logger.sample._target_=tests.samples.loggers.{name}"
