"""Times a script's own training loop for benchmark.py, with no download: stopwatch.py STEPS[:SAVE] MODULE FLAGS...

The scenes are a few generated ones, and the VAE has random weights. With SAVE, the run writes a checkpoint at that
step, goes on, and is killed. Stopwatches that are given one STOPWATCH_LOCK file take turns at computing.
"""

import json
import os
import runpy
import statistics
import sys
import time
import warnings
from contextlib import nullcontext

import numpy as np
import torch
from filelock import FileLock
from torch.utils.flop_counter import FlopCounterMode

import data
from diffusion_decoder import VAE
from support.datasets import generators
from support.training.machine import Machine, total
from support.training.runs import WARM_UP, Run

(count, save, *_), module = map(int, f"{sys.argv.pop(1)}:0".split(":")), sys.argv.pop(1)
prepare, steps, add, began, found, losses = Machine.prepare, Run.steps, Run.add, time.perf_counter(), {}, {}
turn = FileLock(os.environ["STOPWATCH_LOCK"]) if "STOPWATCH_LOCK" in os.environ else nullcontext()


def some_scenes(c):
    draw = generators.tetrominoes if c.size == 35 else generators.textured
    pixels = torch.from_numpy(draw(np.random.default_rng(0), 4 * c.batch_size, c.size)["images"]).contiguous()
    for late in {"variance_start", "compose_start"} & {*c.names()}:  # time the steps that do everything
        setattr(c, late, 0)
    return [data.Scenes(pixels, None, {}, "benchmark", "own", "all")] * 3


def random_vae(_=None):
    torch.manual_seed(0)
    return VAE().requires_grad_(False).eval()


def remembered(self, model, batch, some_idle=False):
    found.update(model=model, units=len(batch[0]), batch=batch)
    with turn:  # cuDNN times its kernels here
        return prepare(self, model, batch, some_idle)


def added(self, share, **values):
    if "loss" in values:
        losses.setdefault(self.step, []).append(share * values["loss"].detach())
    add(self, share, **values)


def clock(machine):
    if machine.device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def timed_steps(self):
    machine, numbers, start = self.machine, steps(self), time.perf_counter()
    yield next(numbers)
    result = {"start": start - began, "first": clock(machine) - start}
    for _ in range(WARM_UP - 1 if machine.compile else 0):
        yield next(numbers)
    # The clock is read only now and then, so that the host can run ahead of a GPU, as it does in training.
    times, stride, waits = [], max(1, count // 8), 0
    with turn, warnings.catch_warnings(record=True, action="always") as caught:
        while self.step < count:
            before, length = clock(machine), min(stride, count - self.step)
            for _ in range(length):
                if machine.cuda:
                    torch.cuda.set_sync_debug_mode("warn")
                caught.clear()
                yield next(numbers)
                waits += sum("called a synchronizing" in str(warning.message) for warning in caught)
                if self.step == save:
                    self.save()
            times.append((clock(machine) - before) / length)

    compiler, (model, units, batch) = torch._dynamo.utils.counters, found.values()
    result |= {
        "batch": self.config.batch_size,
        "steps": self.config.steps,
        "precision": machine.precision,
        "pieces": len(machine.cuts),
        "later": statistics.median_low(times),
        "losses": {step: sum(parts).item() for step, parts in losses.items()},
        "waits": waits,
        "graphs": compiler["stats"]["unique_graphs"] - (machine.compile and machine.may_fall_back),  # less its trial
        "skips": compiler["inductor"]["cudagraph_skips"],
        "gpu_memory": torch.cuda.max_memory_reserved(),
    }
    with FlopCounterMode(display=False) as counter, machine.autocast():
        total(model(*(part[:1] for part in batch))).backward()
    result |= {
        "flops": units * counter.get_total_flops(),
        "activations": units * machine.kept_bytes(model, batch),
        "weights": sum(p.nbytes * (4 if p.requires_grad else 1) for p in model.parameters()),  # with gradient and Adam
    }
    print(json.dumps(result), flush=True)
    (os._exit if save else sys.exit)(0)


data.for_training, VAE.pretrained = some_scenes, random_vae
Machine.prepare, Run.steps, Run.add = remembered, timed_steps, added
Run.time_to_save = Run.time_to_validate = lambda *_, **__: False
runpy.run_module(module, run_name="__main__", alter_sys=True)
