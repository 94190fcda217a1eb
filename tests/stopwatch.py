"""Times a script's own training loop, on random images, for benchmark.py: stopwatch.py STEPS MODULE FLAGS..."""

import json
import runpy
import statistics
import sys
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

import data
from support.training.machine import Machine
from support.training.runs import Run

count, module = int(sys.argv.pop(1)), sys.argv.pop(1)
prepare, steps, began, found = Machine.prepare, Run.steps, time.perf_counter(), {}


def random_scenes(c):
    pixels = torch.randint(256, (c.batch_size, 3, c.size, c.size), generator=torch.Generator().manual_seed(0))
    for late in {"variance_start", "compose_start"} & {*c.names()}:  # time the steps that do everything
        setattr(c, late, 0)
    return [data.Scenes(pixels.byte(), None, {}, "benchmark", "own", "all")] * 3


def remembered(self, model, batch, some_idle=False):
    found.update(model=model, units=len(batch[0]), batch=batch)
    return prepare(self, model, batch, some_idle)


def timed_steps(self):
    times = [time.perf_counter()]
    for step in steps(self):
        yield step
        if self.machine.device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter())
        if step == count + 2 * self.machine.compile:  # CUDA graphs are recorded in the second and third steps
            break
    seconds, (model, units, batch) = torch.tensor(times, dtype=torch.float64).diff().tolist(), found.values()
    with FlopCounterMode(display=False) as counter, self.machine.autocast():
        out = model(*(part[:1] for part in batch))
        (sum(out) if hasattr(out, "_fields") else out[0] if isinstance(out, tuple) else out).backward()
    result = {
        "batch": self.config.batch_size,
        "steps": self.config.steps,
        "start": times[0] - began,
        "first": seconds[0],
        "later": statistics.median_low(seconds[1:]),
        "flops": units * counter.get_total_flops(),
        "activations": units * self.machine.kept_bytes(model, batch),
        "weights": sum(p.nbytes * (4 if p.requires_grad else 1) for p in model.parameters()),  # with gradient and Adam
    }
    print(json.dumps(result))
    sys.exit()


data.for_training, Machine.prepare, Run.steps = random_scenes, remembered, timed_steps
Run.time_to_save = Run.time_to_validate = lambda *_, **__: False
runpy.run_module(module, run_name="__main__", alter_sys=True)
