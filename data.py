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
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import UserError, cache, cli, figures, generators, images, sources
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
    slots: int  # at least one for each object, and one for the background
    read: Callable[..., Iterable[Block]] | None = None
    # Scenes by number, so that a missing file cannot shift a split. If empty, the files name their split.
    splits: dict[str, range] = field(default_factory=dict)
    files: str = "*"                                    # which archives or record files in a folder to read
    urls: dict[str, str] = field(default_factory=dict)  # address -> size
    fetch_from: str = ""                                # where a person must go, if there is no address
    generate: Callable[..., Arrays] | None = None


DEEPMIND = "https://storage.googleapis.com/multi-object-datasets"
OXFORD = "https://thor.robots.ox.ac.uk/datasets/clevrtex"
SUPER_CLEVR = "https://huggingface.co/datasets/RyanWW/Super-CLEVR/resolve/main"

# DISA has no validation set for DeepMind's files, so ours is the records after its test set.
SPRITES = {"train": range(60_000), "test": range(60_000, 60_320), "val": range(60_320, 61_320)}
CLEVR = {"train": range(70_000), "test": range(70_000, 85_000), "val": range(85_000, 87_000)}
GENERATED = {"train": range(60_000), "val": range(60_000, 61_000), "test": range(61_000, 63_000)}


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
    "ptr": Dataset(128, 7, ptr.read, fetch_from="http://ptr.csail.mit.edu (the train and val images and annotations)"),
    "bdd100k": Dataset(128, 11, bdd100k.read, fetch_from="https://www.bdd100k.com (the 100k images, and their labels)"),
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
    if split == "train":  # on these three, L2C reports the validation set
        return "val", "val" if name in ("msn", "ptr", "bdd100k") else "test"
    return ("l2c-val", "l2c-val") if split == "l2c-train" else (split, split)


# ------------------------------------------------------------------------------------------------
# From files to arrays


def generated(dataset: Dataset, size: int, numbers: range) -> Iterator[Block]:
    """Each thousand scenes have a random stream of their own, so the splits share none."""
    assert dataset.generate
    drawn_size = size if dataset.generate is generators.textured else dataset.size
    for first in numbers[::1000]:
        arrays = dataset.generate(np.random.default_rng(first + 1), 1000, drawn_size)
        yield [cache.key(first + i) for i in range(1000)], images.resized(arrays, size)


def downloaded(name: str, dataset: Dataset) -> list[Path]:
    if not dataset.urls:
        hint = f"fetch it from {dataset.fetch_from}" if dataset.fetch_from else "a folder of your images"
        raise UserError(f"{name} needs --data PATH: {hint}")
    instead = "--source generated" if dataset.generate else "--dataset textured"
    advice = f"fetch the files yourself and name them with --data PATH; {instead} needs no download and runs now"
    if len(dataset.urls) > 1:
        cli.note(f"{name} is {len(dataset.urls)} files: {' + '.join(dataset.urls.values())}")
    home = cache_folder() / "downloads" / name
    return [download(url, home / url.rsplit("/", 1)[1], size, advice) for url, size in dataset.urls.items()]


def converted(name: str, path: Path | None, source: str, size: int, split: str) -> Arrays:
    """Scenes sorted by key, from the cache: all of a dataset's splits, or just this one if it is generated."""
    dataset = DATASETS[name]
    if source == "generated":
        numbers = GENERATED.get(split, range(GENERATED["test"].stop))
        draw = partial(generated, dataset, size, numbers)
        return cache.cached(f"{name}-generated-{size}-{split}", None, draw, len(numbers))
    assert dataset.read
    read, title = partial(dataset.read, size=size), f"{name}-{size}"
    needed = None if split == "all" else max((numbers.stop for numbers in dataset.splits.values()), default=None)
    if "tfrecord" in dataset.files:  # up to a million records, of which the splits need the first few
        read, title = partial(read, stop=needed), f"{title}-{needed or 'all'}"
    if not path:  # the downloads are no part of the state, so they may be deleted once converted
        return cache.cached(title, None, lambda: read(downloaded(name, dataset)), needed)
    paths = sources.locate(path, dataset.files)
    title += f"-{cache.short_hash(path.resolve())}"
    return cache.cached(title, sources.state_of(paths), partial(read, paths), needed)


def rows_of(arrays: Arrays, split: str, numbers: range | None, where: str) -> slice:
    """A split is one stretch of the sorted keys: a range of numbers, a group such as "val/", or everything."""
    keys = arrays["keys"]
    low, high = ("", "\U0010ffff") if split == "all" else (f"{split}/", f"{split}0")  # "0" sorts just after "/"
    if numbers:
        low, high = cache.key(numbers.start), cache.key(numbers.stop)
        present = {*keys.tolist(), *arrays.get("seen.only", [])}  # "seen": scenes that a reader filtered out
        if missing := [number for number in numbers if cache.key(number) not in present]:
            raise UserError(f"{where} lacks {len(missing):,} of the {len(numbers):,} scenes of the {split} split, from "
                            f"number {missing[0]:,}: add the missing part, or use --split all for whatever is there")
    if orphans := [key for key in arrays.get("masks.only", []) if low <= key < high]:
        cli.note(f"{len(orphans):,} scenes of {where} have a mask but no image and are left out, first {orphans[0]}")
    first, stop = np.searchsorted(keys, [low, high])
    if first == stop:
        raise UserError(f"{where} has no scenes in the {split} split: add them, or use --split all")
    return slice(first, stop)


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
        return replace(self, images=self.images[:count], masks=None if self.masks is None else self.masks[:count],
                       properties={name: values[:count] for name, values in self.properties.items()})

    def most_objects(self) -> int:
        """In any of the first thousand scenes; 0 without masks."""
        if self.masks is None:
            return 0
        return max(int(mask.flatten().bincount()[1:].count_nonzero()) for mask in self.masks[:1000])

    @cached_property
    def fingerprint(self) -> str:
        """Tells one set of images from another, wherever its files are kept."""
        return self.source if self.source == "generated" else hashlib.sha256(self.images.numpy().data).hexdigest()


def load(name: str, split: str, path: str | Path | None = None, *,
         source: str | None = None, size: int | None = None) -> Scenes:
    """A split (train, val, test or all) as tensors on the CPU, which the system reads in as they are used."""
    dataset = lookup(name)
    if dataset.read and dataset.generate and not (source or path):
        cli.note(f"these {name} scenes are generated look-alikes; the source 'official' downloads DeepMind's file")
    source = choose_source(name, path, source)
    splits = GENERATED if source == "generated" else dataset.splits
    known = [*(splits or ("train", "val", "test")), "all"]
    if split not in known:
        raise UserError(f"{name} has no split {split!r}, only {', '.join(known)}")

    arrays = converted(name, Path(path).expanduser() if path else None, source, size or dataset.size, split)
    where = str(path or f"the {name} download")
    if not len(arrays["keys"]):
        raise UserError(f"{where} holds no images in a layout of --dataset {name}: see docs/datasets.md"
                        + ("" if name == "folder" else ", or use --dataset folder for any images"))
    rows = rows_of(arrays, split, splits.get(split), where)

    # A split has a label for every scene or for none. Only "all" may mix the two kinds, and then has none.
    tensors = {}
    for part in sorted(part for part in arrays if f"{part}.has" in arrays and part != "seen"):
        has = arrays[f"{part}.has"][rows]
        if has.all():
            tensors[part] = torch.from_numpy(arrays[part][rows])
        elif has.any() and (splits or split != "all"):
            first = arrays["keys"][rows][~has][0].lstrip("/")
            raise UserError(f"{where} lacks the {part} of {(~has).sum():,} scenes, the first being {first}")
    return Scenes(tensors.pop("images"), tensors.pop("masks", None), tensors, name, source, split)


# ------------------------------------------------------------------------------------------------
# The data of a run. `config` is either script's Config, and `given` the flags that were typed.


def basics(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that follow from the dataset and the device, for any model."""
    name, dataset = given["dataset"], lookup(given["dataset"])
    preset = given.get("preset") or ("paper" if choose_device(given.get("device", "auto")).type == "cuda" else "quick")
    preferred = "official" if preset == "paper" else "generated"
    source = choose_source(name, given.get("data"), given.get("source"), preferred)
    return {"dataset": name, "preset": preset, "source": source, "size": dataset.size, "slots": dataset.slots}


def enough_slots(config: Any, given: dict[str, Any]) -> None:
    """No table knows how many objects the user's own images have, but their masks do."""
    if config.dataset == "folder" and "slots" not in given:
        scenes = load("folder", config.split, config.data, size=config.size)
        config.slots = max(config.slots, scenes.most_objects() + 1)


def for_training(config: Any) -> list[Scenes]:
    """The scenes that a run trains on, is watched on, and is scored on: a fault in any shows at the start."""
    splits = [load(config.dataset, split, config.data, source=config.source, size=config.size)
              for split in (config.split, *held_out(config.dataset, config.split))]
    if config.slots <= (objects := splits[0].most_objects()):
        cli.note(f"--slots {config.slots} is too few: these scenes have up to {objects} objects and a background")
    return splits


def for_run(config: Any, args: Any, split: str | None = None) -> Scenes:
    """The scenes that a trained run was scored on, unless the command names others."""
    name = args.dataset or config.dataset
    same = name == config.dataset and not args.data and args.source in (None, config.source)
    path = config.data if same else args.data
    split = split or args.split or held_out(name, config.split if same else "train")[1]
    return load(name, split, path, source=choose_source(name, path, args.source, config.source), size=config.size)


def cached_latents(scenes: Scenes, vae: Any, device: torch.device) -> Tensor:
    """L2C's VAE is frozen, so each image is encoded once, and the result is kept on disk."""
    def blocks() -> Iterator[Block]:
        for index, pixels in enumerate(scenes.images.split(16)):
            latents = vae.encode(pixels.to(device) / 127.5 - 1)
            yield [cache.key(16 * index + i) for i in range(len(pixels))], {"latents": latents.cpu().numpy()}

    name = f"{scenes.dataset}-latents-{cache.short_hash((scenes.split, scenes.images.shape, scenes.fingerprint))}"
    return torch.from_numpy(cache.cached(name, vae.SHA256, blocks, len(scenes))["latents"])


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


def main() -> None:
    parser = cli.Parser("data.py", "Prepare a dataset, print its counts, and draw a preview.")
    parser.add_argument("--dataset", required=True, metavar="NAME", help=", ".join(DATASETS))
    parser.add_argument("--data", metavar="PATH", help="files already on disk")
    parser.add_argument("--source", choices=["official", "generated"], help="by default generated, given a choice")
    parser.add_argument("--split", metavar="NAME", help="by default, each one that a training run uses")
    parser.add_argument("--size", type=cli.whole, metavar="N", help="the side of an image; by default the papers'")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the preview; by default runs/DATASET-preview.png")
    args = parser.parse_args()

    usual = ["test"] if args.dataset == "clevrtex-outd" else dict.fromkeys(["train", *held_out(args.dataset, "train")])
    for split in [args.split] if args.split else usual:
        scenes = load(args.dataset, split, args.data, source=args.source, size=args.size)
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
    with cli.plain_errors():
        main()
