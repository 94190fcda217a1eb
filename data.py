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
import zlib
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import UserError, note
from support.datasets import generators, sources
from support.datasets.images import UNLABELLED
from support.datasets.sources import GENERATED, Dataset
from support.interface import cli, figures
from support.readers import bdd100k, clevrtex, deepmind, folder, msn, ptr, superclevr
from support.training.checkpoints import Origin
from support.training.machine import Machine, choose_device
from support.training.settings import Recipe, within_limits

# ------------------------------------------------------------------------------------------------
# The table

DEEPMIND = "https://storage.googleapis.com/multi-object-datasets"
OXFORD = "https://thor.robots.ox.ac.uk/datasets/clevrtex"
SUPER_CLEVR = "https://huggingface.co/datasets/RyanWW/Super-CLEVR/resolve/main"

# DISA has no validation set for DeepMind's files, so ours is the records after its test set.
SPRITES = {"train": range(60_000), "test": range(60_000, 60_320), "val": range(60_320, 61_320)}
CLEVR = {"train": range(70_000), "test": range(70_000, 85_000), "val": range(85_000, 87_000)}


def clevrtex_variant(variant: str, count: int, size: str) -> Dataset:
    splits = {"test": range(count // 10), "val": range(count // 10, count // 5), "train": range(count // 5, count)}
    archives = [variant]
    if variant == "full":  # L2C splits the same scenes differently: it trains on DISA's test set
        splits |= {"l2c-train": range(40_000), "l2c-val": range(40_000, 45_000)}
        archives = [f"full_part{number}" for number in range(1, 6)]
    if variant == "outd":  # new shapes and materials, for testing only
        splits = {"test": range(count)}
    urls = {f"{OXFORD}/clevrtex_{archive}.tar.gz": size for archive in archives}
    return Dataset(128, 11, partial(clevrtex.read, variant=variant), splits, f"clevrtex_{variant}*", urls)


DATASETS = {
    "tetrominoes": Dataset(
        35, 4, deepmind.tetrominoes, SPRITES, "tetrominoes*.tfrecord*", generate=generators.tetrominoes,
        urls={f"{DEEPMIND}/tetrominoes/tetrominoes_train.tfrecords": "300 MB"}),
    "multi-dsprites": Dataset(
        64, 6, deepmind.multi_dsprites, SPRITES, "*colored_on_colored*.tfrecord*", generate=generators.multi_dsprites,
        urls={f"{DEEPMIND}/multi_dsprites/multi_dsprites_colored_on_colored.tfrecords": "up to 1 GB"}),
    "textured": Dataset(32, 5, generate=generators.textured),
    "clevr6": Dataset(
        128, 7, deepmind.clevr6, CLEVR, "clevr*.tfrecord*",
        urls={f"{DEEPMIND}/clevr_with_masks/clevr_with_masks_train.tfrecords": "10.5 GB"}),
    "clevrtex": clevrtex_variant("full", 50_000, "4.7 GB"),
    "clevrtex-outd": clevrtex_variant("outd", 10_000, "5.3 GB"),
    **{f"clevrtex-{variant}": clevrtex_variant(variant, 20_000, "an estimated 10 GB")
       for variant in ("camo", "pbg", "vbg", "grassbg")},
    "super-clevr": Dataset(
        128, 11, superclevr.read, {"train": range(20_000), "val": range(20_000, 25_000), "test": range(25_000, 30_000)},
        urls={f"{SUPER_CLEVR}/images.zip": "an estimated 13 GB",
              f"{SUPER_CLEVR}/superCLEVR_scenes.json": "an estimated 1 GB"}),
    "msn": Dataset(
        128, 5, msn.read, fetch_from="https://drive.google.com/drive/folders/1xNV5nE7ggzISvPU36B_9NS-WlE3C78mC"),
    "ptr": Dataset(128, 7, ptr.read, fetch_from="https://github.com/evelinehong/PTR/issues/2 (the author's links "
                                                "to the train and val images and annotations)"),
    "bdd100k": Dataset(128, 11, bdd100k.read, fetch_from="https://dl.cv.ethz.ch/bdd100k/data/ (the 100k images, and "
                                                         "their labels)"),
    "folder": Dataset(128, 7, folder.read, files=""),
}


def lookup(name: str) -> Dataset:
    if name not in DATASETS:
        raise UserError(f"there is no dataset {name!r}; choose from {', '.join(DATASETS)}")
    return DATASETS[name]


def choose_source(name: str, path: str | Path | None, source: str | None, prefer: str = "generated") -> str:
    """Official files or generated scenes? Only Tetrominoes and Multi-dSprites have both."""
    dataset = lookup(name)
    if path and (source == "generated" or not dataset.read):
        raise UserError(f"generated {name} scenes are drawn on the spot, so --data has no use")
    possible = []
    if dataset.read:
        possible.append("own" if name == "folder" else "official")
    if dataset.generate and not path:
        possible.append("generated")
    if source and source not in possible:
        raise UserError(f"{name} has no {source} source, only {' or '.join(possible)}")
    return source or (prefer if prefer in possible else possible[0])


def held_out(name: str, split: str) -> tuple[str, str]:
    """The splits on which a run that trains on `split` is watched, and finally scored."""
    if split == "train":  # on these four, L2C reports the validation set
        return "val", "val" if name in ("msn", "ptr", "super-clevr", "bdd100k") else "test"
    return ("l2c-val", "l2c-val") if split == "l2c-train" else (split, split)


# ------------------------------------------------------------------------------------------------
# A split as tensors


@dataclass
class Scenes:
    images: Tensor                 # (N, 3, H, W) uint8
    masks: Tensor | None           # (N, H, W) uint8; 0 is the background, and 255 is unlabelled
    properties: dict[str, Tensor]  # (N, E, ...); row k belongs to mask id k
    dataset: str
    source: str                    # official, generated or own
    split: str

    def __len__(self) -> int:
        return len(self.images)

    def only(self, rows: slice | Tensor) -> Scenes:
        return replace(self, images=self.images[rows], masks=None if self.masks is None else self.masks[rows],
                       properties={name: values[rows] for name, values in self.properties.items()})

    def first(self, count: int) -> Scenes:
        return self.only(slice(count))

    def labelled(self, count: int) -> Scenes:
        """The first scenes that have masks, or just the first if none has."""
        if self.masks is None:
            return self.first(count)
        numbers = (number for number, mask in enumerate(self.masks.numpy()) if mask.min() < UNLABELLED)
        return self.only(torch.tensor([*islice(numbers, count)] or [0]))

    def chosen(self, numbers: list[int]) -> Tensor:
        if max(numbers) >= len(self):
            raise UserError(f"there is no scene {max(numbers)}: the split has {len(self):,}, counted from 0")
        return self.images[numbers]

    def most_objects(self) -> int:
        """In any of the first thousand masks; 0 without masks."""
        if (masks := self.labelled(1000).masks) is None:
            return 0
        return max(int(mask.flatten().bincount()[1:UNLABELLED].count_nonzero()) for mask in masks)

    @cached_property
    def fingerprint(self) -> str:
        """Tells one set of images from another, wherever its files are kept."""
        return self.source if self.source == "generated" else hashlib.sha256(self.images.numpy().data).hexdigest()

    @property
    def masks_fingerprint(self) -> str:
        return "" if self.masks is None else hashlib.sha256(self.masks.numpy().data).hexdigest()[:12]

    @property
    def origin(self) -> Origin:
        """What a run keeps of these images, to know each of them again."""
        if self.source == "generated":
            return Origin(self.fingerprint, numbered(self.dataset, self.split))
        hashes = b"".join(hashlib.sha256(image.data).digest()[:8] for image in self.images.numpy())
        return Origin(self.fingerprint, np.frombuffer(hashes, "<i8"))


def numbered(name: str, split: str) -> np.ndarray:
    """Generated scenes are known by their numbers, as their pixels may round differently on another machine."""
    return np.array(sources.generated_numbers(split), np.int64) + (zlib.crc32(name.encode()) << 20)


def load(name: str, split: str, path: str | Path | None = None, *, source: str | None = None,
         size: int | None = None, masks: str = "", hold_out: str = "name", quiet: bool = False) -> Scenes:
    """A split (train, val, test or all) as tensors on the CPU, which the system reads in as they are used."""
    dataset = lookup(name)
    if dataset.read and dataset.generate and not (source or path):
        note(f"these {name} scenes are generated look-alikes; the source 'official' downloads DeepMind's file")
    source = choose_source(name, path, source)
    splits = GENERATED if source == "generated" else dataset.splits
    known = [*(splits or ("train", "val", "test")), "all"]
    if split not in known:
        raise UserError(f"{name} has no split {split!r}, only {', '.join(known)}")

    if masks and source != "own":
        raise UserError("--masks is only for --dataset folder")
    within_limits(size := dataset.size if size is None else size)

    path, options = Path(path).expanduser() if path else None, dict(masks=masks, hold_out=hold_out)
    arrays = sources.converted(name, dataset, path, source, size, split, options if source == "own" else {})
    where = str(path or (f"the generated {split} split" if source == "generated" else f"the {name} download"))
    if not quiet:
        note(sources.summary(arrays, where))
    if not len(arrays["keys"]):
        raise UserError(f"{where} holds no images in a layout of --dataset {name}: see docs/datasets.md"
                        + ("" if name == "folder" else ", or use --dataset folder for any images"))
    rows = sources.rows_of(arrays, split, splits.get(split), where)

    # Training needs no labels, so none is required. A scene without a mask is wholly unlabelled, and a
    # property is of use only if every scene with a mask has it.
    has = {part: arrays[f"{part}.has"][rows] for part in sorted(arrays) if f"{part}.has" in arrays and part != "seen"}
    scored = has["masks"] if np.any(has.get("masks")) else has["images"]
    tensors = {part: torch.from_numpy(arrays[part][rows]) for part in has if has[part][scored].all()}
    return Scenes(tensors.pop("images"), tensors.pop("masks", None), tensors, name, source, split)


# ------------------------------------------------------------------------------------------------
# The data of a run. `config` is either script's Config, and `given` the flags that were typed.


def basics(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that follow from the dataset and the device, for any model."""
    name, dataset = given["dataset"], lookup(given["dataset"])
    preset = given.get("preset") or ("paper" if choose_device(given.get("device", "auto")).type == "cuda" else "quick")
    preferred = "official" if preset == "paper" else "generated"
    source = choose_source(name, given.get("data"), given.get("source"), preferred)
    names = dict(dataset=name, model=given["model"], preset=preset, source=source)
    return names | dict(size=dataset.size, slots=dataset.slots)


def own_scenes(config: Recipe, split: str, quiet: bool = True) -> Scenes:
    """A split of the files that a run trains on."""
    return load(config.dataset, split, config.data, source=config.source, size=config.size, masks=config.masks,
                hold_out=config.hold_out, quiet=quiet)


def enough_slots(config: Recipe, given: dict[str, Any]) -> None:
    """No table knows how many objects the user's own images have, but their masks do."""
    if config.dataset == "folder" and "slots" not in given:
        config.slots = max(config.slots, own_scenes(config, "all").most_objects() + 1)


def check_slots(config: Recipe, *splits: Scenes) -> None:
    if config.slots <= (objects := max(scenes.most_objects() for scenes in splits)):
        note(f"--slots {config.slots} is too few: these scenes have up to {objects} objects and a background")


def for_training(config: Recipe) -> list[Scenes]:
    """The scenes that a run trains on, is watched on, and is scored on: a fault in any shows at the start."""
    scenes = own_scenes(config, config.split, quiet=False)
    validation, test = (own_scenes(config, split) for split in held_out(config.dataset, config.split))
    check_slots(config, scenes, validation, test)
    return [scenes, validation.labelled(512), test]


def advise_on_photos(config: Recipe) -> None:
    if config.dataset == "folder":
        note("this model learns from pixels alone; for real photos, `python -m extras.photos` takes the same --data")


def for_run(config: Recipe, args: Namespace, split: str | None = None) -> Scenes:
    """The scenes that a trained run was scored on, unless the command names others."""
    name = args.dataset or config.dataset
    same = name == config.dataset and not args.data and args.source in (None, config.source)
    path, masks = (config.data, config.masks) if same else (args.data, "")
    scenes = load(name, split or args.split or held_out(name, config.split if same else "train")[1], path,
                  source=choose_source(name, path, args.source, config.source), size=config.size,
                  masks=args.masks or masks, hold_out=config.hold_out if name == config.dataset else "name",
                  quiet=bool(split))
    if not split:
        check_slots(config, scenes)
    return scenes


def seen_in_training(config: Recipe, origin: Origin, scenes: Scenes) -> int | None:
    """How many of these images has a run met? None if it kept no record, and its training images are gone."""
    seen = origin.seen
    if seen is None and config.source == "generated":
        seen = numbered(config.dataset, config.split)
    elif seen is None:
        if (scenes.dataset, scenes.source) != (config.dataset, config.source):
            return 0
        if scenes.fingerprint == origin.fingerprint:
            return len(scenes)
        with suppress(UserError):  # for an answer to this question, nothing is worth a download
            if config.data and not config.init and (again := own_scenes(config, config.split)):
                seen = again.origin.seen if again.fingerprint == origin.fingerprint else None
    return None if seen is None else int(np.isin(np.asarray(scenes.origin.seen), seen).sum())


def for_probe(config: Recipe, args: Namespace) -> tuple[Scenes, Scenes]:
    """The scenes that a probe learns from, and the others on which it is scored."""
    test = for_run(config, args)
    # A file that is taken whole has no training split beside it, so the probe learns from the run's own scenes.
    scenes = own_scenes(config, config.split) if test.split == "all" else for_run(config, args, "train")
    same = scenes.fingerprint == test.fingerprint and (test.source != "generated" or test.split in ("train", "all"))
    if same or scenes.dataset != test.dataset:
        raise UserError("a probe learns from a dataset's train split, and must be scored on other scenes of it")
    return scenes, test


class Batches:
    """The batch of any step, as a function of the seed alone: a resumed run sees the same images."""

    def __init__(self, tensors: list[Tensor], batch_size: int, seed: int, machine: Machine) -> None:
        self.batch_size, self.seed, self.device = batch_size, seed, machine.device
        # What fits in a quarter of the device's memory moves there. Otherwise it stays memory-mapped.
        fits = self.device.type != "cpu" and sum(tensor.nbytes for tensor in tensors) < machine.free_bytes() / 4
        self.tensors = [tensor.to(self.device) for tensor in tensors] if fits else tensors
        self.epoch, self.order = -1, torch.empty(0)

    def __call__(self, step: int) -> list[Tensor]:
        count = len(self.tensors[0])
        epoch, index = divmod(step - 1, max(1, count // self.batch_size))  # a ragged last batch is left out
        if epoch != self.epoch:
            order = np.random.default_rng([self.seed, epoch]).permutation(count)
            order = np.resize(order, max(count, self.batch_size))          # a tiny set repeats to fill one batch
            self.epoch, self.order = epoch, send(torch.from_numpy(order), self.tensors[0].device)
        chosen = self.order[index * self.batch_size : (index + 1) * self.batch_size]
        return [send(tensor[chosen], self.device) for tensor in self.tensors]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda":  # from pinned memory, the host need not wait for the copy
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


# ------------------------------------------------------------------------------------------------
# The command


@cli.plain_errors()
def main() -> None:
    parser = cli.Parser("data.py", "Prepare a dataset, print its counts, and draw a preview.")
    parser.add_argument("--dataset", required=True, metavar="NAME", help=", ".join(DATASETS))
    parser.add_argument("--data", metavar="PATH", help="Read the dataset from these files on disk.")
    parser.add_argument("--masks", default="", metavar="TEXT", help="Own masks are here, or have this in their paths.")
    parser.add_argument("--source", choices=["official", "generated"], help="Given a choice, generated is the default.")
    parser.add_argument("--split", metavar="NAME", help="Prepare this split, not each one that training uses.")
    parser.add_argument("--size", type=cli.whole, metavar="N", help="Resize images to this side, not to the papers'.")
    parser.add_argument("--out", type=Path, metavar="FILE", help="The preview goes here, not to runs/.")
    args = parser.parse_args()

    usual = ["test"] if args.dataset == "clevrtex-outd" else dict.fromkeys(["train", *held_out(args.dataset, "train")])
    for index, split in enumerate([args.split] if args.split else usual):
        scenes = load(args.dataset, split, args.data, source=args.source, size=args.size, masks=args.masks,
                      quiet=index > 0)
        args.source, side = scenes.source, scenes.images.shape[-1]
        masks = "no masks" if scenes.masks is None else f"masks of up to {scenes.most_objects()} objects"
        print(f"{scenes.dataset} ({scenes.source}), {split}: {len(scenes):,} scenes of {side} x {side}, {masks}")
    print(f"properties: {', '.join(scenes.properties) or 'none'}")

    shown = scenes.first(8)
    rows = {"image": list(shown.images.permute(0, 2, 3, 1) / 255)}
    if shown.masks is not None:
        rows["mask"] = list(figures.coloured(shown.masks))
    out = args.out or Path(f"runs/{args.dataset}-preview.png")
    figures.save(figures.sheet(list(rows.values()), [f"{split} {i}" for i in range(len(shown))], list(rows)), out)
    print(f"preview: {out}")


if __name__ == "__main__":
    main()
