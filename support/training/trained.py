"""A network together with the run that made it. Each script's `load` returns a subclass, which reads images."""

from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.training.checkpoints import Origin, find, load_weights, read_seen
from support.training.machine import choose_device, placed
from support.training.settings import Recipe, within_limits


class FromRun[R: Recipe, N: nn.Module](nn.Module):
    def __init__(self, config: R, preset: R, network: N, origin: Origin | None = None) -> None:
        super().__init__()
        self.config, self.network, self.changes = config, network, config.changes(preset)
        self.step, self.origin = config.steps, origin or Origin()
        self.trainable = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)

    def restore(self, run: str | Path, best: bool, slots: int | None, device: str) -> Self:
        """With the run's weights, frozen and in float32, so that every machine gets the same masks."""
        state = load_weights(self.network, (folder := find(run)) / ("best.pt" if best else "checkpoint.pt"))
        self.step, self.origin = state["step"], Origin(state["fingerprint"], read_seen(folder), state.get("init", ""))
        if best and (folder / "results.json").exists():
            self.changes.append("(best on validation)")
        elif best or self.step < self.config.steps:
            self.changes.append(f"({'unfinished; best on validation ' * best}at step {self.step:,})")
        if slots is not None and slots != self.config.slots:
            within_limits(self.config.size, slots)
            self.config.slots = slots
            self.changes.append(f"(scored with {slots} slots)")
        return placed(self, choose_device(device)).requires_grad_(False).eval()

    def read(self, images: Tensor, *, shared: bool = False) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each script's own: masks, slots and errors. With `shared`, all images start from the same noise."""
        raise NotImplementedError

    def prepared(self, images: Tensor) -> Tensor:
        """Images of any size as the network takes them: in [0, 1], at its size and on its device."""
        images = torch.as_tensor(images).to(next(self.parameters()).device)
        if images.ndim != 4 or images.shape[1] != 3 or not images.numel():
            raise ValueError(f"expected images of shape (B, 3, H, W), got {tuple(images.shape)}")
        if images.dtype == torch.uint8:
            images = images / 255
        elif not (images.is_floating_point() and ((images - 0.5).abs() < 0.501).all()):
            raise ValueError(f"expected uint8 or floats in [0, 1], got {images.dtype} up to {images.max()}")
        return resized(images.float(), (self.config.size, self.config.size))


def resized(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """Images or soft masks (B, C, h, w) at another height and width. Masks still sum to one."""
    return x if x.shape[2:] == size else F.interpolate(x, size, mode="bilinear", antialias=True)
