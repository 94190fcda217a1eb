"""Settings, devices, optimisers and run folders."""

from support.training.checkpoints import inherited, read_config
from support.training.machine import Machine
from support.training.optimiser import adam, learned
from support.training.runs import Run
from support.training.settings import Recipe, refuse
from support.training.trained import FromRun, resized

__all__ = ["FromRun", "Machine", "Recipe", "Run", "adam", "inherited", "learned", "read_config", "refuse", "resized"]
