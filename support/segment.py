"""The `segment` command: masks for anyone's image files, at each file's own size."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from support import archives, figures, images
from support.files import atomic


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


@torch.no_grad()
def segment(paths: list[Path], folder: Path, read: Callable[[Tensor], Any], size: int) -> None:
    stems = [path.stem.lower() for path in paths]
    palette = figures.picture(figures.coloured(torch.arange(1, 257)[None])).tobytes()
    for index, path in enumerate(paths):
        photo = read_photo(path)
        torch.manual_seed(0)
        reading = read(model_input(photo, size))
        ids = Image.fromarray(enlarged_ids(reading.masks[0], photo.height, photo.width).numpy())
        ids.putpalette(palette)  # the index stays the slot's number
        name = path.stem if stems.count(stems[index]) == 1 else f"{path.stem}-{index + 1}"
        figures.save(ids, folder / f"{name}-ids.png")
        figures.save(Image.blend(photo, ids.convert("RGB"), 0.5), folder / f"{name}-overlay.png")
        with atomic(folder / f"{name}-slots.npy") as file:
            np.save(file, reading.slots[0].cpu().numpy())
        print(f"{path}: {folder / name}-overlay.png, -ids.png and -slots.npy")
