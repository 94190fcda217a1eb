"""Run folders: what is in one, and how training keeps it whole.

    config.json     every setting
    checkpoint.pt   format number, step, weights, log; until the run ends, the optimisers too
    best.pt         the weights with the best validation FG-ARI
    log.csv  curves.png  latest.png  pictures/  results.json  evaluations/

No random state is saved, because none is needed: each step seeds itself from (seed, step).
"""

import csv
import dataclasses
import io
import math
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from support import UserError, figures, shipped
from support.checkpoints import load_weights, read_config, weights_of, write_checkpoint
from support.cli import note, setting_names, written
from support.files import atomic, write_json
from support.machine import Machine, MachineSettings

MAY_CHANGE = {field.name for field in dataclasses.fields(MachineSettings)} | {"vae"}
# What a kill in the middle of `files.atomic` leaves behind.
LEFTOVER = re.compile(
    r"\.((checkpoint|best)\.pt|log\.csv|(config|results)\.json|(curves|latest|step-\d+)\.png)\.\d+\.tmp"
)
VALIDATIONS = 20  # in a run, evenly spaced


def folder_of(config: Any) -> Path:
    return Path(config.out or f"runs/{config.model}-{config.dataset}-{config.preset}-seed{config.seed}").expanduser()


class Run:
    """The bookkeeping around a training loop. Of several processes, only the first writes."""

    # Known from `restore` on:
    model: nn.Module
    optimisers: list[torch.optim.Optimizer]
    fingerprint: str  # of the training images
    bar: tqdm  # from `steps` on

    def __init__(self, config: Any, machine: Machine) -> None:
        """Claim the folder, and refuse it if it holds another recipe, before any slow work."""
        self.config, self.machine, self.folder = config, machine, folder_of(config)
        self.writes = machine.rank == 0
        self.step, self.saved_step, self.stop = 0, 0, 0  # `stop` is the number of a signal that has come
        self.seconds, self.began, self.next_save, self.pause = 0.0, 0.0, 0.0, 20.0
        self.rows: list[dict[str, float]] = []
        self.sums: dict[str, Tensor] = {}
        if not self.writes:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(self.folder / ".lock", timeout=0)
        try:
            self.lock.acquire()
        except Timeout:
            raise UserError(
                f"another process is training in {self.folder}; wait for it, or choose another --out"
            ) from None
        if (self.folder / "checkpoint.pt").exists():
            self.require_same_recipe()
        elif any((self.folder / name).exists() for name in ("config.json", "results.json", "log.csv")):
            read_config(self.folder, type(config))  # never write over another program's files
        for leftover in [*self.folder.glob(".*.tmp"), *self.folder.glob("pictures/.*.tmp")]:
            if LEFTOVER.fullmatch(leftover.name):
                leftover.unlink()
        device = machine.device.type + (f" x {machine.world}" if machine.world > 1 else "")
        note(f"device {device}, precision {machine.precision}, preset {config.preset}, model {config.model}")
        note(f"data {config.dataset} ({config.source}), run folder {self.folder}")

    def require_same_recipe(self) -> None:
        def recipe(config: Any) -> dict[str, Any]:
            settings = {name: value for name, value in vars(config).items() if name not in MAY_CHANGE}
            return settings | {"init": Path(config.init).name or None}  # it may move, but it must be the same run

        saved, ours = recipe(read_config(self.folder, type(self.config))), recipe(self.config)
        changes = "; ".join(
            f"{written(name, saved[name])}, not {written(name, ours[name])}"
            for name in ours
            if saved[name] != ours[name]
        )
        if changes:
            raise UserError(f"{self.folder} holds a run with {changes}: repeat its flags, or choose another --out")

    def restore(self, model: nn.Module, optimisers: list[torch.optim.Optimizer], fingerprint: str) -> None:
        """Continue from the folder's checkpoint, or start the folder."""
        self.model, self.optimisers, self.fingerprint = model, optimisers, fingerprint
        self.machine.wait_for_all()  # until the first process has accepted the folder
        if (self.folder / "checkpoint.pt").exists():
            state = load_weights(model, self.folder / "checkpoint.pt")
            if state["fingerprint"] != fingerprint:
                raise UserError(
                    f"{self.folder} holds a run on other images than these: give its --data, or choose another --out"
                )
            self.step, self.seconds, self.rows = state["step"], state["seconds"], state["log"]
            self.sums = {name: value.to(self.machine.device) for name, value in state["sums"].items()}
            for optimiser, saved in zip(optimisers, state["optimisers"], strict=False):
                optimiser.load_state_dict(saved)
            if state["scaler"]:
                self.machine.scaler.load_state_dict(state["scaler"])
            if self.writes:
                note(f"resuming at step {self.step:,}" if self.step < self.config.steps else "this run has finished")
        elif self.config.init:
            load_weights(model, shipped.find(self.config.init) / "checkpoint.pt")
        if self.machine.largest(self.step) != -self.machine.largest(-self.step):
            raise UserError(f"the processes do not all find the same checkpoint: put {self.folder} on a shared disk")
        self.saved_step = self.step
        if self.writes:
            paths = {
                name: str(Path(path).expanduser().resolve())
                for name in ("data", "vae")
                if (path := getattr(self.config, name, ""))
            }
            settings = {name: getattr(self.config, name) for name in setting_names(self.config)}
            write_json(self.folder / "config.json", settings | paths)

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1. Ctrl-C and SIGTERM wait for the step and its save."""

        def ask_to_stop(number: int, _: Any) -> None:
            self.stop = number

        before = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM)}
        self.began = time.monotonic() - self.seconds
        self.next_save = time.monotonic() + self.pause
        self.bar = tqdm(
            total=self.config.steps,
            initial=self.step,
            unit="step",
            smoothing=0.02,
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=30,
            disable=not self.writes,
        )
        try:
            while self.step < self.config.steps:
                self.step += 1
                torch.manual_seed(hash((self.config.seed, self.step)))
                yield self.step
                self.bar.update()
                if (number := int(self.machine.largest(self.stop))) and self.step < self.config.steps:
                    if self.writes:
                        self.save()
                        self.bar.close()
                        note(f"stopped and saved at step {self.step:,}; the same command resumes")
                    self.machine.wait_for_all()
                    sys.exit(128 + number)
        finally:
            self.bar.close()
            for kind, handler in before.items():
                signal.signal(kind, handler)

    def add(self, weight: float, **losses: Tensor) -> None:
        """Sum the losses on the device. Reading one would make the host wait for the GPU."""
        for name, loss in losses.items():
            self.sums[name] = self.sums.get(name, 0) + weight * loss.detach()

    def log(self, now: bool = False) -> None:
        """Every so many steps, or `now`, read the mean losses into a row of the log."""
        every = min(100, max(1, self.config.steps // 200))
        if self.step % every and not (now or self.time_to_validate(anywhere=True)):
            return
        count = self.step - (self.rows[-1]["step"] if self.rows else 0)
        means = dict(
            zip(self.sums, (self.machine.mean(torch.stack([*self.sums.values()])) / count).tolist(), strict=True)
        )
        self.require_finite(sum(means.values()))
        self.rows.append({"step": self.step, "seconds": round(time.monotonic() - self.began, 1), **means})
        self.sums = {}
        scores = next(({"val_fg_ari": row["val_fg_ari"]} for row in reversed(self.rows) if "val_fg_ari" in row), {})
        self.bar.set_postfix(means | scores, refresh=False)

    def require_finite(self, number: float) -> None:
        if not math.isfinite(number):
            kept = f"the checkpoint of step {self.saved_step:,} is kept" if self.saved_step else "nothing was saved"
            raise UserError(
                f"the loss or the weights were no longer finite by step {self.step:,}; {kept} "
                "(try a lower --lr, or --precision fp32)"
            )

    def time_to_validate(self, anywhere: bool = False) -> bool:
        total = self.config.steps
        count = min(VALIDATIONS, max(1, total // 50))
        return (self.writes or anywhere) and self.step * count // total > (self.step - 1) * count // total

    def time_to_save(self) -> bool:
        """With each validation, and by the clock: after 20 seconds, then ever more rarely, up to 10 minutes."""
        return self.time_to_validate() or (self.writes and time.monotonic() > self.next_save)

    def validated(self, scores: dict[str, Any]) -> None:
        best = max(row.get("val_fg_ari", -math.inf) for row in self.rows)
        self.rows[-1] |= {f"val_{name}": value for name, value in scores.items() if isinstance(value, float)}
        if self.rows[-1].get("val_fg_ari", -math.inf) > best:
            write_checkpoint(
                self.folder / "best.pt",
                {"step": self.step, "fingerprint": self.fingerprint, "model": weights_of(self.model)},
            )

    def save(self, picture: Image.Image | None = None) -> None:
        weights = weights_of(self.model)
        self.require_finite(sum(value.sum().item() for value in [*weights.values(), *self.sums.values()]))
        self.require_finite(sum(value for row in self.rows[-1:] for value in row.values()))
        if picture:
            figures.save(picture, self.folder / "latest.png", self.folder / "pictures" / f"step-{self.step:06d}.png")
        if self.rows:
            figures.save(figures.curves(self.rows), self.folder / "curves.png")
            text = io.StringIO()
            table = csv.DictWriter(
                text, list(dict.fromkeys(name for row in self.rows for name in row)), lineterminator="\n"
            )
            table.writeheader()
            table.writerows({name: v if name == "step" else f"{v:.6g}" for name, v in row.items()} for row in self.rows)
            with atomic(self.folder / "log.csv") as file:
                file.write(text.getvalue().encode())
        # The checkpoint goes last: whatever a crash cuts short before it is made again on resuming.
        write_checkpoint(
            self.folder / "checkpoint.pt",
            {
                "step": self.step,
                "seconds": time.monotonic() - self.began,
                "fingerprint": self.fingerprint,
                "model": weights,
                "optimisers": [o.state_dict() for o in self.optimisers if self.step < self.config.steps],
                "scaler": self.machine.scaler.state_dict(),
                "log": self.rows,
                "sums": self.sums,
            },
        )
        self.saved_step, self.pause = self.step, min(1.5 * self.pause, 600)
        self.next_save = time.monotonic() + self.pause
