"""Hooks as a researcher would write them, sound and unsound."""

import json
import os
import time

import numpy as np

from trainkeel.stats import Image


def hook(name, key="mine", **arguments):
    target = f"+hooks.{key}._target_=tests.hooks.samples.{name}"
    return target, *(f"+hooks.{key}.{k}={v}" for k, v in arguments.items())


def host(array):
    if hasattr(array, "detach"):
        return (array.full_tensor() if hasattr(array, "full_tensor") else array).detach().numpy()
    return np.asarray(array)


class Diary:
    """Notes every call. Its state differs by rank, and it steers the run from one rank only."""

    every = 3

    def __init__(self, save_at=None, stop_at=None, stop_after=None):
        self.save_at, self.stop_at, self.stop_after = save_at, stop_at, stop_after
        self.calls, self.total = [], np.zeros(2)

    def after_step(self, run):
        self.calls.append(["step", run.step, run.rank])
        self.total += run.step * (1 + run.rank)
        run.log({"diary/calls": len(self.calls), "diary/picture": Image(np.eye(2)), "note": "hi"})
        if run.rank == int(os.environ["WORLD_SIZE"]) - 1:
            if run.step == self.save_at:
                run.request_save()
            if run.step == self.stop_at:
                run.request_stop()

    def after_evaluation(self, run, metrics):
        self.calls.append(["evaluation", run.step, metrics["eval/examples"]])
        if run.rank == 0:
            run.lr_scale *= 0.5
            if run.step == self.stop_after:
                run.request_stop()

    def on_finish(self, run):
        exported = (run.path / "model.safetensors").exists() or run.rank > 0
        told = {"calls": self.calls, "total": self.total.tolist(), "exported": exported}
        (run.path / f"diary{run.rank}.json").write_text(json.dumps(told))

    def state_dict(self):
        return {"calls": self.calls, "total": self.total}

    def load_state_dict(self, state):
        self.calls, self.total = state["calls"], state["total"]


class Recorder:
    """Writes the weights after each step."""

    def after_step(self, run):
        np.savez(
            run.path / f"weights{run.step}.npz", **{k: host(v) for k, v in run.weights.items()}
        )


class Scale:
    def __init__(self, at, to):
        self.every, self.to = at, to

    def after_step(self, run):
        run.lr_scale = self.to


class AtRest:
    """Has the run evaluate the weights that it starts from."""

    def on_start(self, run):
        run.request_stop()


class TorchLookahead:
    """Pulls the weights back to a slow copy, and keeps tensors of several kinds."""

    every = 4

    def on_start(self, run):
        import torch

        if not hasattr(self, "slow"):
            self.slow = [p.detach().clone() for p in run.state["model"].parameters()]
            self.large, self.small = torch.zeros(2**16, dtype=torch.bfloat16), torch.zeros(())

    def after_step(self, run):
        import torch

        self.large += torch.rand(2**16)
        self.small += run.rank + torch.rand(())
        with torch.no_grad():
            for slow, fast in zip(self.slow, run.state["model"].parameters(), strict=True):
                fast.copy_(slow.lerp_(fast, 0.5))

    def after_evaluation(self, run, metrics):
        import torch

        self.small += torch.rand(())

    def on_finish(self, run):
        (run.path / f"sum{run.rank}").write_text(f"{self.large.double().sum()} {self.small}")

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class JaxLookahead:
    """The same on JAX. It hands the run arrays that it keeps using."""

    every = 4

    def on_start(self, run):
        import jax

        if not hasattr(self, "slow"):
            self.slow = jax.tree.map(jax.numpy.copy, run.state["model"])
            self.large, self.key = jax.numpy.zeros(2**16, "bfloat16"), jax.random.key(run.rank)

    def after_step(self, run):
        import jax

        self.key, key = jax.random.split(self.key)
        self.large += jax.random.uniform(key, (2**16,), "bfloat16")
        self.slow = jax.tree.map(lambda a, b: (a + b) / 2, self.slow, run.state["model"])
        run.state["model"] = self.slow

    def on_finish(self, run):
        (run.path / f"sum{run.rank}").write_text(f"{np.asarray(self.large, float).sum()}")

    state_dict, load_state_dict = TorchLookahead.state_dict, TorchLookahead.load_state_dict


class HeldSteps:
    """Logs how many steps JAX still holds back when it is called."""

    def after_step(self, run):
        run.log({"held": len(run._trainer.runtime._chunks._held)})


class Faulty:
    every = 5

    def __init__(self, fault, rank=0):
        self.fault, self.rank = fault, rank

    def after_step(self, run):
        if run.rank == self.rank:
            getattr(self, f"_{self.fault}")(run)
        elif self.fault == "disagree":
            run.lr_scale = 0.1

    def _raise(self, run):
        raise KeyError("no such layer")

    def _hang(self, run):
        time.sleep(1e6)

    def _disagree(self, run):
        run.lr_scale = 0.2

    def _misspell(self, run):
        run.lr_scael = 0.5

    def _add(self, run):
        run.state["average"] = run.state["model"]

    def _evaluate(self, run):
        run.evaluate("now", run.weights)

    def _assign(self, run):
        run.weights["kernel"] = 0

    def _nest(self, run):
        run.log({"mine": {"loss": 1}})

    def _scale(self, run):
        run.lr_scale = 0.5


class Usurper:
    def after_step(self, run):
        run.log({"train/loss": -1})


class SpoilsTheEnd:
    def after_evaluation(self, run, metrics):
        if run.step == 40:
            run.state["model"] = run.state["model"] * np.nan


class Stages:
    """On torch, leaves dropout off and the first layer frozen from step 12 on."""

    every = 12

    def after_step(self, run):
        if run.step == 12:
            run.state["model"].eval().layers[0].requires_grad_(False)


class Prunes:
    def after_step(self, run):
        from torch.nn.utils import prune

        prune.l1_unstructured(run.state["model"].head, "weight", 0.5)


class Misspelt:
    def after_evalution(self, run, metrics):
        pass


class FromLightning:
    def on_train_batch_end(self, trainer, module):
        pass


class WrongArguments:
    def after_evaluation(self, run):
        pass


class OnlySaves(Recorder):
    def state_dict(self):
        return {}


class Unsavable(OnlySaves):
    def state_dict(self):
        return {"seen": {1, 2}}

    def load_state_dict(self, state):
        pass
