"""BDD100k (Yu et al. 2020): driving photos without masks, of which L2C keeps the sunny daytime ones."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from support import UserError
from support.datasets import archives
from support.datasets.cache import Block
from support.readers import image_scene


def read(paths: list[Path], size: int) -> Iterator[Block]:
    sunny, labelled = set(), set()
    for _, member in archives.members(paths, r"[^/]*\.json"):
        for frame in archives.json_items(member):
            if isinstance(frame, dict) and isinstance(tags := frame.get("attributes"), dict) and "weather" in tags:
                labelled.add(name := str(frame.get("name")).removesuffix(".jpg"))
                if tags["weather"] == "clear" and tags.get("timeofday") == "daytime":  # no label says "sunny"
                    sunny.add(name)

    splits: dict[str, bool] = {}  # whether any of a split's photos has a label

    def photos() -> Iterator[tuple[archives.Member, partial[Block]]]:
        for found, member in archives.members(paths, r"(?:(train|val|test)/)?([0-9a-f]{8}-[0-9a-f]{8})\.jpg"):
            if "10k" in member.name.split("/"):  # another set, with splits of its own
                continue
            split, name = (found[1] or "other").lower(), found[2]
            splits[split] = splits.get(split, False) or name in labelled
            if name in sunny:
                sunny.remove(name)
                yield member, partial(image_scene, f"{split}/{name}", member.where, size)

    yield from archives.decode_all(photos())
    if splits and not any(splits.values()):
        raise UserError(
            f"no label file in {paths[0]} gives the weather of its photos: put BDD100k's labels beside them, "
            "or use --dataset folder to take every photo"
        )
