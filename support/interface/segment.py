"""The files of the `segment` command: masks for anyone's images, at each image's own size.

The model sees squares, in the proportions that it was trained on. The central square is the one that training and
`eval` take. Others, each half overlapping the last, cover the rest of the image.
"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from support import UserError, note
from support.datasets import archives, images
from support.files import atomic
from support.interface import figures
from support.readers import folder, names
from support.training.checkpoints import outputs
from support.training.trained import FromRun

BATCH, BATCH_PIXELS = 32, 20_000_000  # a batch ends at so many squares, or so many pixels of waiting images
LONGEST = 32  # times the shorter side


def opened(path: Path) -> list[Image.Image]:
    """A file's image, or each page of a stack."""
    with archives.naming(path):
        if folder.is_array(path.name):
            return [images.as_rgb(page) for page in images.of_array(np.load(path))]
        return [images.as_rgb(page).copy() for page in images.pages(images.opened(path.read_bytes(), str(path)))]


def central_squares(paths: list[Path], size: int) -> Tensor:
    return torch.from_numpy(np.stack([images.fit_image(opened(path)[0], size) for path in paths]))


def within(path: Path) -> list[str]:
    """A folder's images, without their masks and without the pictures that this project drew."""
    found = [name for name in archives.listing(path) if folder.PICTURE.fullmatch(name) and not folder.is_array(name)]
    marked = names.marked(found, names.MASK)
    photos = []
    for name in sorted({*found} - names.owners(marked, {*found} - marked).keys()):
        with (path / name).open("rb") as file:
            photos += [name] * (not images.is_ours(file.read(images.HEADER)))
    if not photos:
        raise UserError(f"{path} holds no images")
    note(f"{path}: {len(photos):,} images; {len(found) - len(photos):,} masks and earlier results are left out")
    return photos


def sources(paths: list[Path]) -> list[tuple[Path, str]]:
    """Each image file and the name of its results. Equal names, in any letter case, get numbers that none has."""
    found = []
    for path in paths:
        found += [(path / name, name) for name in within(path)] if path.is_dir() else [(path, path.name)]
    stems = [name.removesuffix(file.suffix) for file, name in found]
    taken = Counter(stem.casefold() for stem in stems)
    for index, stem in enumerate(stems):
        if taken[stem.casefold()] > 1:
            while stems[index].casefold() in taken:
                stems[index] += f"-{index + 1}"
            taken[stems[index].casefold()] = 1
    return [(file, stem) for (file, _), stem in zip(found, stems, strict=True)]


def corners(image: Image.Image) -> list[tuple[int, int]]:
    """The left and top of each square: the central one, and then outwards."""
    side, spare = min(image.size), abs(image.width - image.height)
    step, centre = max(1, side // 2), spare // 2
    starts = dict.fromkeys([*range(centre, 0, -step), 0, *range(centre, spare, step), spare])
    return [(start, 0) if image.width > side else (0, start) for start in starts]


def enlarged_ids(masks: Tensor, side: int) -> Tensor:
    """Enlarging the soft masks before choosing among them gives smooth outlines. One at a time, to save memory."""
    best, ids = torch.zeros(side, side), torch.zeros(side, side, dtype=torch.uint8)
    for slot, mask in enumerate(masks):
        mask = F.interpolate(mask[None, None], (side, side), mode="bilinear")[0, 0]
        ids.masked_fill_(mask > best, slot)
        best = torch.maximum(best, mask)
    return ids


def joined(image: Image.Image, masks: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """One id map from the masks (squares, K, h, w), and a slot for each id. The central square has ids 0 to K - 1."""
    side, count = min(image.size), masks.shape[1]
    ids, rows = torch.full((image.height, image.width), -1, dtype=torch.int32), list[Tensor]()
    for (left, top), own_masks, own_slots in zip(corners(image), masks, slots, strict=True):
        old, new = ids[top : top + side, left : left + side], enlarged_ids(own_masks, side).int()
        table = ((old + 1) * count + new).flatten().bincount(minlength=(len(rows) + 1) * count).view(-1, count)
        fresh, shared = table[0], table[1:]
        # A slot goes on with an id if, where the squares overlap, their IoU is over a half.
        same = 3 * shared > shared.sum(dim=0) + shared.sum(dim=1, keepdim=True)
        numbers = []
        for k in range(count):
            numbers.append(int(same[:, k].int().argmax()) if same[:, k].any() else len(rows))
            if len(rows) < count or (fresh[k] and not same[:, k].any()):
                rows.append(own_slots[k])
        old.copy_(old.where(old >= 0, torch.tensor(numbers, dtype=torch.int32)[new]))
    return ids, torch.stack(rows)


class Photo(NamedTuple):
    path: Path
    stem: Path  # of the files to write
    image: Image.Image
    squares: Tensor  # (squares, 3, size, size)

    def save(self, masks: Tensor, slots: Tensor) -> None:
        numbers, slots = joined(self.image, masks, slots)
        if len(slots) > 256:
            raise UserError(f"{self.path} has more segments than the 256 that a PNG's palette holds: cut it in parts")
        ids = Image.fromarray(numbers.byte().numpy())
        ids.putpalette(figures.picture(figures.coloured(torch.arange(1, 257)[None])).tobytes())
        figures.save(ids, Path(f"{self.stem}-ids.png"))
        figures.save(Image.blend(self.image, ids.convert("RGB"), 0.5), Path(f"{self.stem}-overlay.png"))
        with atomic(Path(f"{self.stem}-slots.npy")) as file:
            np.save(file, slots.numpy())
        print(f"{self.path}: {self.stem}-overlay.png, -ids.png and -slots.npy")


def photos(path: Path, stem: Path, size: int) -> Iterator[Photo]:
    for number, image in enumerate(pages := opened(path), 1):
        if max(image.size) > LONGEST * (side := min(image.size)):
            raise UserError(f"{path} is over {LONGEST} times as long as it is wide: cut it in parts")
        squares = [images.fit_image(image.crop((x, y, x + side, y + side)), size) for x, y in corners(image)]
        yield Photo(path, stem / f"page-{number}" if pages[1:] else stem, image, torch.from_numpy(np.stack(squares)))


def run(model: FromRun, args: Namespace) -> None:
    """A file that cannot be read is named, and does not hold up the others."""
    out, files, waiting, faults = args.out or outputs(args.run) / "segments", sources(args.images), list[Photo](), []
    for number, (path, name) in enumerate(files, 1):
        try:
            waiting += photos(path, out / name, model.config.size)
        except (UserError, OSError) as error:
            faults.append(error)
        counts, pixels = [len(p.squares) for p in waiting], sum(p.image.width * p.image.height for p in waiting)
        if waiting and (number == len(files) or sum(counts) >= BATCH or pixels >= BATCH_PIXELS):
            parts = []
            for squares in torch.cat([photo.squares for photo in waiting]).split(BATCH):
                torch.manual_seed(0)  # every square starts from the same noise, so no image depends on another
                parts.append(model.read(squares, shared=True)[:2])
            masks, slots = (torch.cat(own).cpu().split(counts) for own in zip(*parts, strict=True))
            for photo, *reading in zip(waiting, masks, slots, strict=True):
                photo.save(*reading)
            waiting = []
    for fault in faults[1:]:
        note(f"error: {fault}")
    if faults:
        raise faults[0]
