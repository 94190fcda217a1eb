"""Run folders: what is in one, and how training keeps it whole.

    config.json     every setting
    checkpoint.pt   format number, step, weights, log; until the run ends, the optimisers too
    best.pt         the weights with the best validation FG-ARI
    log.csv  curves.png  latest.png  pictures/  results.json  evaluations/

No random state is saved, because none is needed: each step seeds itself from (seed, step).
"""

import csv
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
from torch import GradScaler, Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from support import UserError, note
from support.files import atomic, write_json
from support.interface import figures, reports
from support.training.checkpoints import find, load_weights, read_config, weights_of, write_checkpoint
from support.training.machine import Machine
from support.training.settings import MAY_CHANGE, Recipe, written

# What a kill in the middle of `files.atomic` leaves behind.
LEFTOVER = re.compile(r"\.(checkpoint|best|log|config|results|curves|latest|step-\d+)\.(pt|csv|json|png)\.\d+\.tmp")
VALIDATIONS = 20  # in a run, evenly spaced


class Run:
    """The bookkeeping around a training loop. Of several processes, only the first writes."""

    def __init__(self, config: Recipe, machine: Machine) -> None:
        """Claim the folder, and refuse it if it holds another recipe, before any slow work."""
        default = f"runs/{config.model}-{config.dataset}-{config.preset}-seed{config.seed}"
        self.config, self.machine, self.writes = config, machine, machine.rank == 0
        self.folder = Path(config.out or default).expanduser()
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
            raise UserError(f"another process is training in {self.folder}; wait, or choose another --out") from None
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
        def recipe(config: Recipe) -> dict[str, Any]:
            settings = {name: value for name, value in vars(config).items() if name not in MAY_CHANGE}
            return settings | {"init": Path(config.init).name or None}  # it may move, but it must be the same run

        saved, ours = recipe(read_config(self.folder, type(self.config))), recipe(self.config)
        differing = [name for name in ours if saved[name] != ours[name]]
        changes = "; ".join(f"{written(name, saved[name])}, not {written(name, ours[name])}" for name in differing)
        if changes:
            raise UserError(f"{self.folder} holds a run with {changes}: repeat its flags, or choose another --out")

    def restore(self, model: nn.Module, optimisers: list[Optimizer], scaler: GradScaler, fingerprint: str) -> None:
        """Continue from the folder's checkpoint, or start the folder. The `fingerprint` is the training images'."""
        self.model, self.optimisers, self.scaler, self.fingerprint = model, optimisers, scaler, fingerprint
        self.machine.wait_for_all()  # until the first process has accepted the folder
        if (self.folder / "checkpoint.pt").exists():
            state = load_weights(model, self.folder / "checkpoint.pt")
            if state["fingerprint"] != fingerprint:
                raise UserError(f"{self.folder} holds a run on other images: give its --data, or another --out")
            self.step, self.seconds, self.rows = state["step"], state["seconds"], state["log"]
            self.sums = {name: value.to(self.machine.device) for name, value in state["sums"].items()}
            for optimiser, saved in zip(optimisers, state["optimisers"], strict=False):
                optimiser.load_state_dict(saved)
            if state["scaler"]:
                scaler.load_state_dict(state["scaler"])
            if self.writes:
                note(f"resuming at step {self.step:,}" if self.step < self.config.steps else "this run has finished")
        elif self.config.init:
            load_weights(model, find(self.config.init) / "checkpoint.pt")
        if self.machine.largest(self.step) != -self.machine.largest(-self.step):
            raise UserError(f"the processes do not all find the same checkpoint: put {self.folder} on a shared disk")
        self.saved_step = self.step
        if self.writes:
            settings = {name: getattr(self.config, name) for name in self.config.names()}
            paths = {n: str(Path(settings[n]).expanduser().resolve()) for n in ("data", "vae") if settings.get(n)}
            write_json(self.folder / "config.json", settings | paths)

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1. Ctrl-C and SIGTERM wait for the step and its save."""

        def ask_to_stop(number: int, _: Any) -> None:
            self.stop = number

        before = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM)}
        self.began = time.monotonic() - self.seconds
        self.next_save = time.monotonic() + self.pause
        pace: dict[str, Any] = dict(smoothing=0.02, mininterval=0.2 if sys.stderr.isatty() else 30, maxinterval=30)
        total, silent = self.config.steps, not self.writes
        self.bar = tqdm(total=total, initial=self.step, unit="step", dynamic_ncols=True, disable=silent, **pace)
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
            if self.writes and self.step < self.config.steps:
                self.lock.release()  # a notebook outlives its run
            for kind, handler in before.items():
                signal.signal(kind, handler)

    def add(self, share: float, **values: Tensor | float) -> None:
        """Sum the tensors on the device, as reading one would make the host wait. A plain 0 is an idle loss."""
        for name, value in values.items():
            if isinstance(value, Tensor):
                self.sums[name] = self.sums.get(name, 0) + share * value.detach()

    def log(self, gradient_norm: Tensor, now: bool = False) -> None:
        """Every so many steps, or `now`, read the means into a row of the log."""
        self.add(1, gradient_norm=gradient_norm.nan_to_num(0, 0))  # fp16 overflows now and then, and skips that step
        every = min(100, max(1, self.config.steps // 200))
        if self.step % every and not (now or self.time_to_validate(anywhere=True)):
            return
        count = self.step - (self.rows[-1]["step"] if self.rows else 0)
        sums = self.machine.mean(torch.stack([*self.sums.values()]))
        means = dict(zip(self.sums, (sums / count).tolist(), strict=True))
        self.require_finite(sum(means.values()))
        self.rows.append({"step": self.step, "seconds": round(time.monotonic() - self.began, 1), **means})
        self.sums = {}
        scores = next(({"val_fg_ari": row["val_fg_ari"]} for row in reversed(self.rows) if "val_fg_ari" in row), {})
        self.bar.set_postfix(means | scores, refresh=False)

    def require_finite(self, number: float) -> None:
        if not math.isfinite(number):
            kept = f"the checkpoint of step {self.saved_step:,} is kept" if self.saved_step else "nothing was saved"
            advice = "try a lower --lr, or --precision fp32"
            raise UserError(f"the loss or the weights were no longer finite by step {self.step:,}; {kept} ({advice})")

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
            write_checkpoint(self.folder / "best.pt", self.weights())

    def weights(self) -> dict[str, Any]:
        return {"step": self.step, "fingerprint": self.fingerprint, "model": weights_of(self.model)}

    def save(self, picture: Image.Image | None = None) -> None:
        state = self.weights()
        state |= {"seconds": time.monotonic() - self.began, "log": self.rows, "sums": self.sums}
        self.require_finite(sum(value.sum().item() for value in [*state["model"].values(), *self.sums.values()]))
        self.require_finite(sum(value for row in self.rows[-1:] for value in row.values()))
        if picture:
            figures.save(picture, self.folder / "latest.png", self.folder / "pictures" / f"step-{self.step:06d}.png")
        if self.rows:
            figures.save(figures.curves(self.rows), self.folder / "curves.png")
            columns = list(dict.fromkeys(name for row in self.rows for name in row))
            table = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
            table.writeheader()
            table.writerows({name: v if name == "step" else f"{v:.6g}" for name, v in row.items()} for row in self.rows)
            with atomic(self.folder / "log.csv") as file:
                file.write(text.getvalue().encode())
        # The checkpoint goes last: whatever a crash cuts short before it is made again on resuming.
        state["optimisers"] = [o.state_dict() for o in self.optimisers if self.step < self.config.steps]
        write_checkpoint(self.folder / "checkpoint.pt", state | {"scaler": self.scaler.state_dict()})
        self.saved_step, self.pause = self.step, min(1.5 * self.pause, 600)
        self.next_save = time.monotonic() + self.pause

    def finish(self, results: dict[str, Any]) -> None:
        write_json(self.folder / "results.json", results)
        self.lock.release()
        reports.show(results)
        note(f"pictures, curves and results are in {self.folder}")
