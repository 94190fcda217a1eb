"""The files of the `segment` command: masks for anyone's images, at each image's own size."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from support.datasets import archives, images
from support.files import atomic
from support.interface import figures
from support.training.checkpoints import outputs


def read_photo(path: Path) -> Image.Image:
    with archives.naming(path):
        return images.as_rgb(images.opened(path.read_bytes(), str(path)))


def model_input(photo: Image.Image, size: int) -> Tensor:
    """The whole photo, squeezed into a square (1, 3, size, size): a crop would leave some of it without masks."""
    return torch.from_numpy(np.array(photo.resize((size, size), Image.Resampling.BILINEAR))).permute(2, 0, 1)[None]


def enlarged_ids(masks: Tensor, height: int, width: int) -> Tensor:
    """Enlarging the soft masks before choosing among them gives smooth outlines. One at a time, to save memory."""
    best, ids = torch.zeros(height, width), torch.zeros(height, width, dtype=torch.uint8)
    for slot, mask in enumerate(masks.cpu()):
        mask = F.interpolate(mask[None, None], (height, width), mode="bilinear")[0, 0]
        ids.masked_fill_(mask > best, slot)
        best = torch.maximum(best, mask)
    return ids


class Photo(NamedTuple):
    image: Image.Image
    pixels: Tensor  # for the model
    stem: Path  # of the files to write

    def save(self, masks: Tensor, slots: Tensor) -> None:
        ids = Image.fromarray(enlarged_ids(masks[0], self.image.height, self.image.width).numpy())
        ids.putpalette(figures.picture(figures.coloured(torch.arange(1, 257)[None])).tobytes())
        figures.save(ids, Path(f"{self.stem}-ids.png"))
        figures.save(Image.blend(self.image, ids.convert("RGB"), 0.5), Path(f"{self.stem}-overlay.png"))
        with atomic(Path(f"{self.stem}-slots.npy")) as file:
            np.save(file, slots[0].cpu().numpy())


def photos(args: Namespace, size: int) -> Iterator[Photo]:
    stems, folder = [path.stem.lower() for path in args.images], args.out or outputs(args.run) / "segments"
    for index, path in enumerate(args.images):
        image, name = read_photo(path), path.stem if stems.count(stems[index]) == 1 else f"{path.stem}-{index + 1}"
        torch.manual_seed(0)
        yield Photo(image, model_input(image, size), folder / name)
        print(f"{path}: {folder / name}-overlay.png, -ids.png and -slots.npy")
