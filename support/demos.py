"""What the three one-minute demos share: scenes, a bare training loop, and a command line."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import trange

from support import cli, figures, generators, optimiser
from support.machine import Machine, MachineSettings

Fit = Callable[[nn.Module, Callable[[Tensor], Tensor], Tensor], None]  # model, loss of a batch, images


def tetrominoes(pieces: int, size: int = 35) -> Tensor:
    """5,000 generated images (N, 3, size, size) in [0, 1], each of 1 to 3 `pieces`."""
    scenes = generators.tetrominoes(np.random.default_rng(0), 5000, size)
    return torch.from_numpy(scenes["images"] * (scenes["masks"] <= pieces)[:, None]).contiguous() / 255


def main(name: str, demo: Callable[[Fit], Image.Image], steps: int) -> None:
    def fit(model: nn.Module, loss: Callable[[Tensor], Tensor], images: Tensor) -> None:
        """On all but the first 100 images, which are left for the picture."""
        optimisers = optimiser.build(machine.place(model), lr=2e-3, muon_lr=4e-3, beta2=0.99)
        for step in trange(args.steps, desc="training", mininterval=1):
            with machine.autocast():
                value = loss(images[torch.randint(100, len(images), (16,))])
            machine.backward(value)
            machine.clip(optimisers, 0.03)
            machine.step(optimisers, min(40 * (step + 1) / args.steps, 1, 2 - 2 * step / args.steps))
        model.requires_grad_(False)

    with cli.plain_errors():
        parser = cli.Parser(f"{name}.py", demo.__doc__)
        parser.add_argument("--steps", type=cli.whole, default=steps, metavar="N", help=f"by default {steps}")
        parser.add_argument("--out", type=Path, default=f"runs/{name}.png", metavar="FILE", help="default: %(default)s")
        args = parser.parse_args()
        machine = Machine(MachineSettings(device="cpu"))
        torch.manual_seed(0)
        figures.save(demo(fit), args.out)
        print(args.out)
