"""What the three one-minute demos share: scenes, the updates of a short run, and a command line."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import trange

from support.datasets import generators
from support.interface import cli
from support.training.machine import choose_device, placed
from support.training.optimiser import adam


def tetrominoes(pieces: int, size: int = 35) -> Tensor:
    """5,000 generated images (N, 3, size, size) in [0, 1], each of 1 to 3 `pieces`."""
    scenes = generators.tetrominoes(np.random.default_rng(0), 5000, size)
    return torch.from_numpy(scenes["images"] * (scenes["masks"] <= pieces)[:, None]).contiguous() / 255


def training(model: nn.Module, images: Tensor, steps: int) -> Iterator[Tensor]:
    """Batches of all but the first 100 images. After each, the weights follow the gradient that the caller left."""
    optimiser = adam(placed(model, images.device), 2e-3, 0.99, 4e-3)
    for step in trange(steps, desc="training", mininterval=1):
        yield images[torch.randint(100, len(images), (16,))]
        nn.utils.clip_grad_norm_(model.parameters(), 0.03)
        for group in optimiser.param_groups:
            group["lr"] = min(40 * (step + 1) / steps, 1, 2 - 2 * step / steps) * group["peak_lr"]
        optimiser.step()
        optimiser.zero_grad()
    model.requires_grad_(False)


def start(name: str, description: str | None, steps: int) -> tuple[int, Path]:
    """The steps to train for, and where to save the picture."""
    parser = cli.Parser(f"{name}.py", description)
    parser.add_argument("--steps", type=cli.whole, default=steps, metavar="N", help=f"The default is {steps}.")
    parser.add_argument("--out", type=Path, default=f"runs/{name}.png", help="The default is %(default)s.")
    args = parser.parse_args()
    choose_device("cpu")
    torch.manual_seed(0)
    print(args.out)
    return args.steps, args.out
