"""Every dataset of both papers behind one function: `load(name, split)`.

The published files are gzipped records, tar files and JSON, all slow to read. So each dataset is
converted once, at the size that the model wants, into plain uint8 arrays. A training batch is then
one indexing operation: no workers and no decoding.

    download, --data or generator -> reader -> cache of arrays -> split -> Scenes -> Batches

    python data.py --dataset textured                     prepare it, describe it, draw a preview
    python data.py --dataset clevrtex --data ~/clevrtex   the same, from files on disk

Shapes:  N scenes   H, W pixels   E entities: the background, then the objects
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import UserError, archives, cache, cli, figures, generators, images
from support.cache import Arrays, Block
from support.download import download
from support.files import cache_folder
from support.machine import Machine, choose_device
from support.readers import bdd100k, clevrtex, deepmind, folder, msn, ptr, superclevr

# ------------------------------------------------------------------------------------------------
# The table


@dataclass(frozen=True)
class Dataset:
    size: int   # the side of an image in the papers
    slots: int  # the papers' number: at least one for each object, and one for the background
    read: Callable[..., Iterable[Block]] | None = None
    # Scenes by number, so a missing file cannot shift a split. Without these, the files name their split.
    splits: dict[str, range] = field(default_factory=dict)
    files: str = "*"  # which archives or record files in a folder are this dataset's
    urls: dict[str, str] = field(default_factory=dict)  # address -> size
    fetch_from: str = ""                                # where a person must go, if there is no address
    generate: Callable[..., Arrays] | None = None


def ranges(**ends: tuple[int, int]) -> dict[str, range]:
    return {name.replace("_", "-"): range(*pair) for name, pair in ends.items()}


def clevrtex_variant(variant: str, count: int, size: str) -> Dataset:
    splits = ranges(test=(0, count // 10), val=(count // 10, count // 5), train=(count // 5, count))
    parts = [variant]
    if variant == "full":  # L2C split the same scenes differently: it trains on DISA's test set
        splits |= ranges(l2c_train=(0, 40_000), l2c_val=(40_000, 45_000))
        parts = [f"full_part{i}" for i in range(1, 6)]
    return Dataset(128, 11, partial(clevrtex.read, variant=variant), ranges(test=(0, count)) if variant == "outd" else splits,
                   f"clevrtex_{variant}*", {f"{OXFORD}/clevrtex_{part}.tar.gz": size for part in parts})


DEEPMIND = "https://storage.googleapis.com/multi-object-datasets"
OXFORD = "https://thor.robots.ox.ac.uk/datasets/clevrtex"
SUPER_CLEVR = "https://huggingface.co/datasets/RyanWW/Super-CLEVR/resolve/main"
# DISA's train and test records. It has no validation set, so ours is the records that come next.
SPRITES = ranges(train=(0, 60_000), test=(60_000, 60_320), val=(60_320, 61_320))
GENERATED = ranges(train=(0, 60_000), val=(60_000, 61_000), test=(61_000, 63_000))

DATASETS = {
    "tetrominoes": Dataset(35, 4, deepmind.tetrominoes, SPRITES, "tetrominoes*.tfrecord*",
                           {f"{DEEPMIND}/tetrominoes/tetrominoes_train.tfrecords": "300 MB"}, generate=generators.tetrominoes),
    "multi-dsprites": Dataset(64, 6, deepmind.multi_dsprites, SPRITES, "*colored_on_colored*.tfrecord*",
                              {f"{DEEPMIND}/multi_dsprites/multi_dsprites_colored_on_colored.tfrecords": "up to 1 GB"},
                              generate=generators.multi_dsprites),
    "textured": Dataset(32, 5, generate=generators.textured),
    "clevr6": Dataset(128, 7, deepmind.clevr6, ranges(train=(0, 70_000), test=(70_000, 85_000), val=(85_000, 87_000)),
                      "clevr*.tfrecord*", {f"{DEEPMIND}/clevr_with_masks/clevr_with_masks_train.tfrecords": "10.5 GB"}),
    "clevrtex": clevrtex_variant("full", 50_000, "4.7 GB"),
    "clevrtex-outd": clevrtex_variant("outd", 10_000, "5.3 GB"),
    **{f"clevrtex-{name}": clevrtex_variant(name, 20_000, "roughly 10 GB") for name in ("camo", "pbg", "vbg", "grassbg")},
    "super-clevr": Dataset(128, 11, superclevr.read, ranges(train=(0, 20_000), val=(20_000, 25_000), test=(25_000, 30_000)),
                           urls={f"{SUPER_CLEVR}/images.zip": "roughly 12 GB", f"{SUPER_CLEVR}/superCLEVR_scenes.json": "roughly 1 GB"}),
    "msn": Dataset(128, 5, msn.read, fetch_from="https://drive.google.com/drive/folders/1xNV5nE7ggzISvPU36B_9NS-WlE3C78mC"),
    "ptr": Dataset(128, 7, ptr.read, fetch_from="http://ptr.csail.mit.edu (the train and val images and annotations)"),
    "bdd100k": Dataset(128, 11, bdd100k.read, fetch_from="https://www.bdd100k.com (the 100k images, and their labels)"),
    "folder": Dataset(128, 7, folder.read),
}


def lookup(name: str) -> Dataset:
    if name not in DATASETS:
        raise UserError(f"there is no dataset {name!r}; choose from {', '.join(DATASETS)}")
    return DATASETS[name]


def choose_source(name: str, path: str | Path | None, source: str | None, prefer: str = "generated") -> str:
    """Official files or generated scenes? Only Tetrominoes and Multi-dSprites have both."""
    dataset = lookup(name)
    own = "own" if name == "folder" else "official"
    possible = [own] * bool(dataset.read) + ["generated"] * bool(dataset.generate and not path)
    if not possible or (source == "generated" and path):
        raise UserError(f"generated {name} scenes are drawn on the spot, so --data has no use")
    if source and source not in possible:
        raise UserError(f"{name} has no {source} source, only {' or '.join(possible)}")
    return source or (prefer if prefer in possible else possible[0])


def held_out(name: str, split: str) -> tuple[str, str]:
    """The splits on which a run that trains on `split` is watched, and finally scored."""
    if split == "train":  # L2C scores on the validation set, and these three publish no test labels or layout
        return "val", "val" if name in ("msn", "ptr", "bdd100k") else "test"
    return ("l2c-val", "l2c-val") if split == "l2c-train" else (split, split)


# ------------------------------------------------------------------------------------------------
# From files to arrays


def generated(dataset: Dataset, size: int) -> Iterator[Block]:
    """Each thousand scenes have a random stream of their own, so the splits share none."""
    assert dataset.generate
    for first in range(0, GENERATED["test"].stop, 1000):
        rng = np.random.default_rng(first + 1)
        arrays = dataset.generate(rng, 1000, size if dataset.generate is generators.textured else dataset.size)
        yield [cache.key(first + i) for i in range(1000)], images.resized(arrays, size)


def downloaded(name: str, dataset: Dataset) -> list[Path]:
    if not dataset.urls:
        raise UserError(f"{name} needs --data PATH" + (f": fetch it from {dataset.fetch_from}" if dataset.fetch_from else ", a folder of images"))
    instead = "--source generated" if dataset.generate else "--dataset textured"
    advice = f"fetch the files yourself and name them with --data PATH; {instead} needs no download and runs now"
    if len(dataset.urls) > 1:
        cli.note(f"{name} is {len(dataset.urls)} files: {' + '.join(dataset.urls.values())}")
    return [download(url, cache_folder() / "downloads" / name / url.rsplit("/", 1)[1], size, advice) for url, size in dataset.urls.items()]


def on_disk(name: str, dataset: Dataset, path: Path) -> list[Path]:
    """What to read, given a file, or a folder that holds loose files, archives or both."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir() or name == "folder":
        return [path]
    inside = sorted(file for file in path.iterdir() if fnmatch(file.name.lower(), dataset.files) and not archives.is_hidden(file.name))
    if "tfrecord" not in dataset.files:
        return [path, *filter(archives.is_archive, inside)]
    if len(inside := [file for file in inside if file.suffix not in (".part", ".lock")]) != 1:
        raise UserError(f"{path} holds {len(inside)} files named like {dataset.files}; give --data the record file itself")
    return inside


def converted(name: str, path: Path | None, source: str, size: int, everything: bool) -> Arrays:
    dataset = DATASETS[name]
    if source == "generated":
        return cache.cached(f"{name}-generated-{size}", None, partial(generated, dataset, size), GENERATED["test"].stop)
    assert dataset.read
    read, title, total = dataset.read, f"{name}-{size}", max((r.stop for r in dataset.splits.values()), default=None)
    if "tfrecord" in dataset.files:  # a million records, of which the splits need the first 6%
        read, title = partial(read, stop=None if everything else total), title + "-all" * everything
    total = None if everything or name == "clevr6" else total
    if not path:  # the downloads are no part of the state, so they may be deleted once converted
        return cache.cached(title, None, lambda: read(downloaded(name, dataset), size), total)
    paths = on_disk(name, dataset, path)
    state = hashlib.sha256()  # any change to a file's name, length or date converts the source again
    for root in paths:
        for file in [f"{root}/{inner}" for inner in archives.listing(root)] if root.is_dir() else [str(root)]:
            if os.path.exists(file) and (not root.is_dir() or file.rsplit(".", 1)[-1].lower() not in ("pt", "csv", "log", "txt")):
                state.update(repr((file, (about := os.stat(file)).st_size, about.st_mtime_ns)).encode())
    return cache.cached(f"{title}-{cache.short_hash(path.resolve())}", state.hexdigest(), lambda: read(paths, size), total)


@dataclass
class Scenes:
    images: Tensor                 # (N, 3, H, W) uint8
    masks: Tensor | None           # (N, H, W) uint8; 0 is the background
    properties: dict[str, Tensor]  # (N, E, ...); row k belongs to mask id k
    dataset: str
    source: str                    # official, generated or own
    split: str

    def __len__(self) -> int:
        return len(self.images)

    def first(self, count: int) -> "Scenes":
        return Scenes(self.images[:count], None if self.masks is None else self.masks[:count],
                      {name: values[:count] for name, values in self.properties.items()}, self.dataset, self.source, self.split)

    def most_objects(self) -> int:
        """In any of the first thousand scenes; 0 without masks."""
        return 0 if self.masks is None else max(int(mask.flatten().bincount()[1:].count_nonzero()) for mask in self.masks[:1000])

    @cached_property
    def fingerprint(self) -> str:
        """Tells one set of images from another, wherever its files are kept."""
        if self.source == "generated":
            return self.source
        return hashlib.sha256(self.images.numpy().data).hexdigest()


def load(name: str, split: str, path: str | Path | None = None, *, source: str | None = None, size: int | None = None) -> Scenes:
    """A split (train, val, test or all) as tensors on the CPU, which the system reads as they are used."""
    dataset, asked = lookup(name), source
    source = choose_source(name, path, source)
    if source == "generated" and dataset.read and not asked:
        cli.note(f"these {name} scenes are generated look-alikes; the source 'official' downloads DeepMind's file")
    splits = GENERATED if source == "generated" else dataset.splits
    if split not in (known := [*(splits or ("train", "val", "test")), "all"]):
        raise UserError(f"{name} has no split {split!r}, only {', '.join(known)}")
    arrays = converted(name, Path(path).expanduser() if path else None, source, size or dataset.size, split == "all")

    where, keys = path or f"the {name} download", arrays["keys"]
    if not len(keys):
        raise UserError(f"{where} holds no {'' if name == 'folder' else name + ' '}images (docs/datasets.md shows the layouts)")
    low, high = "", "\U0010ffff"
    if split in splits:
        low, high = cache.key(splits[split].start), cache.key(splits[split].stop)
        wanted = np.array([cache.key(number) for number in splits[split]])
        if len(missing := np.setdiff1d(wanted, np.r_[keys, arrays.get("seen.only", keys[:0])], assume_unique=True)):
            raise UserError(f"{where} lacks {len(missing):,} of the {len(wanted):,} scenes of {name}'s {split} split, from number "
                            f"{int(missing[0][1:]):,}: add the missing part, or use --split all for whatever is there")
    elif split != "all":
        low, high = f"{split}/", f"{split}0"  # "0" follows "/"
    rows = slice(*np.searchsorted(keys, [low, high]))
    if rows.start == rows.stop:
        raise UserError(f"{where} has no scenes in the {split} split: add them, or use --split all for whatever is there")
    if len(orphans := [key for key in arrays.get("masks.only", []) if low <= key < high]):
        cli.note(f"{len(orphans):,} scenes of {where} have a mask but no image and are left out, the first being {orphans[0]}")

    tensors = {}
    for part in sorted(part for part in arrays if f"{part}.has" in arrays and part != "seen"):
        has = arrays[f"{part}.has"][rows]
        if has.all():
            tensors[part] = torch.from_numpy(arrays[part][rows])
        elif has.any() and (splits or split != "all"):
            raise UserError(f"{where} lacks the {part} of {(~has).sum():,} scenes, the first being {keys[rows][~has][0].lstrip('/')}")
    return Scenes(tensors.pop("images"), tensors.pop("masks", None), tensors, name, source, split)


def for_training(config: Any) -> list[Scenes]:
    """The scenes that a run trains on, is watched on, and is scored on: a fault in any shows at the start."""
    splits = config.split, *held_out(config.dataset, config.split)
    scenes = {split: load(config.dataset, split, config.data, source=config.source, size=config.size) for split in dict.fromkeys(splits)}
    if config.slots <= (objects := scenes[config.split].most_objects()):
        cli.note(f"--slots {config.slots} is too few: these scenes have up to {objects} objects and a background")
    return [scenes[split] for split in splits]


def for_run(config: Any, args: Any, split: str | None = None) -> Scenes:
    """The scenes that a trained run was scored on, unless the command names others."""
    name = args.dataset or config.dataset
    same = name == config.dataset and not args.data and args.source in (None, config.source)
    path = config.data if same else args.data
    split = split or args.split or held_out(name, config.split if same else "train")[1]
    return load(name, split, path, source=choose_source(name, path, args.source, config.source), size=config.size)


def basics(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that follow from the dataset and the device, for any model."""
    name, path = given["dataset"], given.get("data")
    dataset = lookup(name)
    preset = given.get("preset") or ("paper" if choose_device(given.get("device", "auto")).type == "cuda" else "quick")
    source = choose_source(name, path, given.get("source"), "official" if preset == "paper" else "generated")
    return {"dataset": name, "preset": preset, "source": source, "size": dataset.size, "slots": dataset.slots}


def enough_slots(config: Any, given: dict[str, Any]) -> None:
    """No table knows how many objects the user's own images have, but their masks do."""
    if config.dataset == "folder" and "slots" not in given:
        config.slots = max(config.slots, 1 + load("folder", config.split, config.data, size=config.size).most_objects())


# ------------------------------------------------------------------------------------------------
# From arrays to batches


class Batches:
    """The batch of any step, as a function of the seed alone: a resumed run sees the same images."""

    def __init__(self, tensors: list[Tensor], batch_size: int, seed: int, machine: Machine) -> None:
        self.batch_size, self.seed, self.device = batch_size, seed, machine.device
        # What fits in a quarter of the device's memory moves there. Otherwise it stays memory-mapped.
        fits = self.device.type != "cpu" and sum(tensor.nbytes for tensor in tensors) < machine.free_bytes() / 4
        self.tensors = [tensor.to(self.device) for tensor in tensors] if fits else tensors
        self.epoch, self.order = -1, torch.empty(0)

    def __call__(self, step: int) -> list[Tensor]:
        count, home = len(self.tensors[0]), self.tensors[0].device
        epoch, index = divmod(step - 1, max(1, count // self.batch_size))  # a ragged last batch is left out
        if epoch != self.epoch:
            order = np.random.default_rng([self.seed, epoch]).permutation(count)
            order = np.resize(order, max(count, self.batch_size))          # a tiny set repeats to fill one batch
            self.epoch, self.order = epoch, self.send(torch.from_numpy(order), home)
        chosen = self.order[index * self.batch_size :][: self.batch_size]
        return [self.send(tensor[chosen], self.device) for tensor in self.tensors]

    @staticmethod
    def send(tensor: Tensor, device: torch.device) -> Tensor:
        """From pinned memory, a copy to the GPU does not make the host wait."""
        return tensor.pin_memory().to(device, non_blocking=True) if tensor.is_cpu and device.type == "cuda" else tensor.to(device)


# ------------------------------------------------------------------------------------------------
# The command


def main() -> None:
    parser = cli.Parser("data.py", "Prepare a dataset, print its counts, and draw a preview.")
    parser.add_argument("--dataset", required=True, choices=DATASETS, metavar="NAME", help=", ".join(DATASETS))
    parser.add_argument("--data", metavar="PATH", help="files already on disk")
    parser.add_argument("--source", choices=["official", "generated"], help="for Tetrominoes and Multi-dSprites; by default generated")
    parser.add_argument("--split", metavar="NAME", help="by default, each one that a training run uses")
    parser.add_argument("--size", type=cli.amount(int), metavar="N", help="the side of an image; by default the papers'")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the preview; by default runs/DATASET-preview.png")
    args = parser.parse_args()

    usual = ["test"] if args.dataset == "clevrtex-outd" else dict.fromkeys(["train", *held_out(args.dataset, "train")])
    for split in [args.split] if args.split else usual:
        scenes = load(args.dataset, split, args.data, source=args.source, size=args.size)
        args.source, side = scenes.source, scenes.images.shape[-1]
        print(f"{scenes.dataset} ({scenes.source}), {split}: {len(scenes):,} scenes of {side} x {side}, "
              + ("no masks" if scenes.masks is None else f"masks of up to {scenes.most_objects()} objects")
              + (f", properties {', '.join(scenes.properties)}" if scenes.properties else ""))
    rows = [list(scenes.images[:8].permute(0, 2, 3, 1) / 255)]
    if scenes.masks is not None:
        rows.append(list(figures.coloured(scenes.masks[:8])))
    out = args.out or Path(f"runs/{args.dataset}-preview.png")
    figures.save(figures.sheet(rows, [f"{split} {i}" for i in range(len(rows[0]))], ["image", "mask"][: len(rows)]), out)
    print(f"preview: {out}")


if __name__ == "__main__":
    with cli.plain_errors():
        main()
