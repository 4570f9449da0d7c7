"""Faults that no signal can cause. With this folder on PYTHONPATH, every process of a server loads this file.

It wraps a few methods as their modules are imported. They misbehave when a prompt starts with a marker token, or
when a test leaves a file in the server's home folder.
"""

import os
import signal
import sys
import time
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from pathlib import Path

MARKERS = range(49000, 49005)
KILLS_WORKER, KILLS_DRIVER, MAKES_NAN, BREAKS_GRAMMAR, BREAKS_TEXT = MARKERS
SLOW_STEP_S = 0.1


def claimed(name):
    """True for the one process that takes the file, and so the fault."""
    try:
        (Path.home() / name).unlink()
    except FileNotFoundError:
        return False
    return True


def before(owner, name):
    def install(hook):
        original = getattr(owner, name)

        def method(self, *args, **options):
            hook(self, *args)
            return original(self, *args, **options)

        setattr(owner, name, method)

    return install


def scheduler(module):
    @before(module.Scheduler, "commit")
    def _(self, *_):
        if claimed("raise"):
            raise RuntimeError("an injected fault")
        if claimed("spin"):
            while True:
                pass
        if claimed("block"):
            time.sleep(3600)  # in C, where no exception reaches it
        if any(each.tokens[0] == KILLS_DRIVER and each.steps_in_flight for each in self.sequences()):
            os.kill(os.getpid(), signal.SIGKILL)


def sequence(module):
    @before(module.Sequence, "masks")
    def _(self, *_):
        if self.tokens[0] == BREAKS_GRAMMAR and self.has_output:
            raise sys.modules["rayllm.errors"].RequestError("an injected fault")


def tuner(module):
    """On a tiny model no draft would pay, so none would be made."""
    costs = module.DraftCosts.of
    module.DraftCosts.of = lambda *args: module.DraftCosts(0, 0, 0) if "DRAFTS_ARE_FREE" in os.environ else costs(*args)


def detokenizer(module):
    @before(module.Detokenizer, "push")
    def _(self, token):
        if token == BREAKS_TEXT:
            raise RuntimeError("an injected fault")


def worker(module):
    if "WORKERS_HAVE_ONE_CORE" in os.environ:
        module.host.usable_cores = lambda: 1

    @before(module.Worker, "load")
    def _(self, *_):
        if (Path.home() / "broken").exists():
            raise RuntimeError("the device has fallen off the bus")

    @before(module.Worker, "launch")
    def _(self, *_):
        if (Path.home() / "slow").exists():
            time.sleep(SLOW_STEP_S)
        if claimed("worker spins"):
            while True:
                pass
        if claimed("worker sleeps"):
            time.sleep(3600)


def embedding(module):
    embed = module.Embedding.__call__

    def call(self, ids):
        if (ids == KILLS_WORKER).any():
            os.kill(os.getpid(), signal.SIGKILL)
        states = embed(self, ids)
        states[ids == MAKES_NAN] = float("nan")
        return states

    module.Embedding.__call__ = call


PATCHES = {
    "rayllm.core.scheduler": scheduler,
    "rayllm.core.sequence": sequence,
    "rayllm.core.speculation.tuner": tuner,
    "rayllm.text.detokenizer": detokenizer,
    "rayllm.worker.worker": worker,
    "rayllm.layers.embedding": embedding,
}


class Finder(MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), PATCHES[name](module))
        return spec


if __name__ == "sitecustomize":  # and not when a test imports the markers
    sys.meta_path.insert(0, Finder())
