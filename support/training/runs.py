"""Run folders: what is in one, and how training keeps it whole.

    config.json     every setting; once there are weights, only its paths ever change
    checkpoint.pt   format number, step, weights, log; until the run ends, the optimisers too
    best.pt         the weights with the best validation FG-ARI, or without masks the least validation loss
    seen.npy        a hash of each training image, so that a result can say whether its images are new
    log.csv  curves.png  latest.png  pictures/  results.json  evaluations/

No random state is saved, because none is needed: each step seeds itself from (seed, step).
"""

import csv
import io
import math
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from PIL import Image
from torch import GradScaler, Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from support import UserError, note
from support.files import atomic, masks_elsewhere, write_json
from support.interface import figures, reports
from support.training import checkpoints
from support.training.checkpoints import Origin, find, load_weights, read_checkpoint, read_config, write_checkpoint
from support.training.machine import Machine
from support.training.settings import MAY_CHANGE, Recipe, written

# What a kill in the middle of `files.atomic` leaves behind.
LEFTOVER = re.compile(
    r"\.(checkpoint|best|log|config|results|curves|latest|seen|step-\d+)\.(pt|csv|json|png|npy)\.\d+\.tmp"
)
VALIDATIONS = 20  # in a run, evenly spaced
WARM_UP = 3  # steps in which a model is compiled, and CUDA graphs are recorded

STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Terminal:
    """Standard error, for the progress bar. When its reader goes away, the run is asked to save and stop."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        try:
            print(text, end="", file=sys.stderr, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            self.run.stop = self.run.stop or 13  # SIGPIPE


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
        self.best = -math.inf
        self.begun = any((self.folder / name).exists() for name in ("checkpoint.pt", "best.pt"))
        if self.begun:
            config.hold_out = read_config(self.folder, type(config)).hold_out
        if not self.writes:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(self.folder / ".lock", timeout=0)
        try:
            self.lock.acquire()
        except Timeout:
            raise UserError(f"another process is training in {self.folder}; wait, or choose another --out") from None
        if self.begun or (self.folder / "results.json").exists():
            self.require_same_recipe()
        elif any((self.folder / name).exists() for name in ("config.json", "log.csv")):
            read_config(self.folder, type(config))  # never write over another program's files
        for leftover in [*self.folder.glob(".*.tmp"), *self.folder.glob("pictures/.*.tmp")]:
            if LEFTOVER.fullmatch(leftover.name):
                leftover.unlink()
        device = machine.device.type + (f" x {machine.world}" if machine.world > 1 else "")
        note(f"device {device}, precision {machine.precision}, preset {config.preset}, model {config.model}")
        note(f"data {config.dataset} ({config.source}), run folder {self.folder}")
        if config.preset == "paper" and not self.begun and config.steps >= 10_000:
            cost = "up to days on a GPU" if machine.cuda else "days to months without CUDA"
            note(f"{config.steps:,} steps of the paper preset take {cost}; --preset quick is the small alternative")

    def require_same_recipe(self) -> None:
        def recipe(config: Recipe) -> dict[str, Any]:
            settings = {name: value for name, value in vars(config).items() if name not in MAY_CHANGE}
            return settings | {"init": Path(config.init).name or None}  # it may move, but it must be the same run

        saved, ours = recipe(read_config(self.folder, type(self.config))), recipe(self.config)
        differing = [name for name in ours if saved[name] != ours[name]]
        changes = "; ".join(f"{written(name, saved[name])}, not {written(name, ours[name])}" for name in differing)
        if changes:
            raise UserError(f"{self.folder} holds a run with {changes}: repeat its flags, or choose another --out")

    def restore(self, model: nn.Module, optimisers: list[Optimizer], scaler: GradScaler, images: Origin) -> Origin:
        """Continue from the folder's checkpoint, or start the folder."""
        self.model, self.optimisers, self.scaler, self.origin = model, optimisers, scaler, images
        self.machine.wait_for_all()  # until the first process has accepted the folder
        if (self.folder / "best.pt").exists() and not (self.folder / "checkpoint.pt").exists():
            # The run starts again, and must beat these weights to replace them.
            self.best = self.on_same_images(read_checkpoint(self.folder / "best.pt")).get("merit", math.inf)
        if (self.folder / "checkpoint.pt").exists():
            state = self.on_same_images(load_weights(model, self.folder / "checkpoint.pt"))
            self.origin = Origin(images.fingerprint, checkpoints.read_seen(self.folder), state.get("init", ""))
            if self.origin.seen is None and not self.config.init:
                self.origin = images
            self.best = state.get(
                "merit", max([self.best, *(row.get("val_fg_ari", self.best) for row in state["log"])])
            )
            self.step, self.seconds, self.rows = state["step"], state["seconds"], state["log"]
            self.sums = {name: value.to(self.machine.device) for name, value in state["sums"].items()}
            for optimiser, saved in zip(optimisers, state["optimisers"], strict=False):
                optimiser.load_state_dict(saved)
            if state["scaler"]:
                scaler.load_state_dict(state["scaler"])
            if self.writes:
                note(f"resuming at step {self.step:,}" if self.step < self.config.steps else "this run has finished")
        elif self.config.init:
            self.start_from(find(self.config.init))
        if self.machine.largest(self.step) != -self.machine.largest(-self.step):
            raise UserError(f"the processes do not all find the same checkpoint: put {self.folder} on a shared disk")
        self.saved_step = self.step
        if self.writes:
            self.record()
        return self.origin

    def on_same_images(self, state: dict[str, Any]) -> dict[str, Any]:
        if state["fingerprint"] != self.origin.fingerprint:
            raise UserError(f"{self.folder} holds a run on other images: give its --data, or another --out")
        return state

    def start_from(self, source: Path) -> None:
        weights = load_weights(self.model, source / "checkpoint.pt")["model"]
        theirs, seen, before = checkpoints.read_seen(source), self.origin.seen, read_config(source, type(self.config))
        if theirs is not None and seen is not None and before.size == self.config.size:
            seen = np.union1d(seen, theirs)
        elif before.source == self.config.source != "generated":  # it may have met any of these images
            seen = None
        self.origin = Origin(self.origin.fingerprint, seen, checkpoints.weights_hash(weights))

    def record(self) -> None:
        settings = {name: getattr(self.config, name) for name in self.config.names()}
        settings |= {n: str(Path(settings[n]).expanduser().resolve()) for n in ("data", "vae") if settings.get(n)}
        settings["masks"] = str(masks_elsewhere(self.config.data, self.config.masks) or self.config.masks)
        if self.begun:
            saved = checkpoints.read_json(self.folder / "config.json")
            settings = saved | {n: settings[n] for n in ("data", "masks", "vae") if settings.get(n) or saved.get(n)}
        write_json(self.folder / "config.json", settings)
        if self.origin.seen is None:
            (self.folder / "seen.npy").unlink(missing_ok=True)
        else:
            with atomic(self.folder / "seen.npy") as file:
                np.save(file, self.origin.seen)

    def steps(self) -> Iterator[int]:
        """The steps still to do, from 1. A signal to stop waits for the step and its save; a second does not."""

        first, asked = self.step + 1, math.inf

        def ask_to_stop(number: int, _: Any) -> None:
            nonlocal asked
            # Launchers pass a signal on, so one may come twice at once. That is not yet a second request.
            if time.monotonic() > asked + 1 or (self.step == first and self.machine.compile):
                sys.exit(128 + number)
            self.stop, asked = number, min(asked, time.monotonic())

        heeded = [n for n in STOPS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]  # `nohup` holds
        before = {number: signal.signal(number, ask_to_stop) for number in heeded}
        self.began = time.monotonic() - self.seconds
        self.next_save = time.monotonic() + self.pause
        pace: dict[str, Any] = dict(smoothing=0.02, mininterval=0.2 if sys.stderr.isatty() else 30, maxinterval=30)
        total, silent = self.config.steps, not self.writes
        pace |= dict(file=Terminal(self), dynamic_ncols=True)
        self.bar = tqdm(total=total, initial=self.step, unit="step", disable=silent, **pace)
        try:
            while self.step < self.config.steps:
                self.step += 1
                torch.manual_seed(hash((self.config.seed, self.step)))
                yield self.step
                if self.step < first + WARM_UP:
                    self.bar.unpause()  # leaves this step's time out of the rate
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
        self.rows[-1] |= {f"val_{name}": value for name, value in scores.items() if isinstance(value, float)}
        merit = -scores["loss" if "loss" in scores else "mse"] if scores["fg_ari"] is None else scores["fg_ari"]
        if merit > self.best and not scores["collapsed"]:
            self.best = merit
            write_checkpoint(self.folder / "best.pt", self.weights())

    def weights(self) -> dict[str, Any]:
        about = {
            "step": self.step,
            "merit": self.best,
            "fingerprint": self.origin.fingerprint,
            "init": self.origin.init,
        }
        return about | {"model": checkpoints.weights_of(self.model)}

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
