"""Runs a script under torchrun, and saves what each process saw: spy.py FOLDER SCRIPT FLAGS..."""

import os
import sys
from pathlib import Path

import torch

from helpers import command
from support.training.machine import Machine

prepare, seen = Machine.prepare, {"images": []}


def watched(self, model, *args, **options):
    wrapped = prepare(self, model, *args, **options)
    wrapped.register_forward_pre_hook(lambda _, inputs: seen["images"].append(inputs[0].flatten(-3).flatten(0, -2)))
    seen["weights"] = [weight.data for weight in model.parameters()]
    return wrapped


Machine.prepare = watched
command(*sys.argv[2:])
torch.save(seen, Path(sys.argv[1]) / f"process{os.environ['RANK']}.pt")
