"""The user's own images, with or without masks: a folder, an archive of one, or arrays.

names.py reads the paths, and masks.py the masks' pixels. Whatever is not used is counted in a remark.
"""

import hashlib
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from support import UserError
from support.datasets import archives, images, masks
from support.datasets.archives import Member
from support.datasets.cache import Arrays, Block
from support.readers import coco, names, scene

PICTURE = re.compile(rf".*\.({images.SUFFIXES}|heic|heif|avif|npy)", re.IGNORECASE | re.DOTALL)
PHOTO, FLAT, FLAT_GREY = range(3)  # how much a picture looks like a mask
Label = tuple[str, bytes | coco.Entry]  # its name, and its compressed file or its entry in a JSON file


def files(paths: list[Path]) -> Iterator[Member]:
    """An .npz file is a folder of arrays. A second path holds the masks, and appears as the folder `--masks/`."""
    for prefix, path in zip(("", "--masks/"), paths, strict=False):
        for _, member in archives.members([path], "[^/]*"):
            if not prefix and paths[1:] and Path(member.where).resolve().is_relative_to(paths[1]):
                continue
            if not member.name.lower().endswith(".npz"):
                yield member._replace(name=prefix + member.name)
                continue
            folder = prefix + f"{member.name[:-4]}/" * (member.where != str(path))
            with archives.naming(member.where), zipfile.ZipFile(io.BytesIO(member.read())) as arrays:
                for info in arrays.infolist():
                    where = f"{info.filename} in {member.where}"
                    yield Member(folder + info.filename, where, info.file_size, partial(arrays.open, info))


def is_array(name: str) -> bool:
    return name.lower().endswith(".npy")


def copies(paths: list[Path], photos: set[str]) -> set[str]:
    """Of equal files with one name in one split, all but the one with the shortest path."""
    groups: dict[tuple[str, str, bytes], list[str]] = {}
    for member in (member for member in files(paths) if member.name in photos) if photos else []:
        key = names.named_split(member.name), names.parts(member.name)[1], hashlib.sha256(member.read()).digest()
        groups.setdefault(key, []).append(member.name)
    return {name for group in groups.values() for name in sorted(group, key=lambda name: (len(name), name))[1:]}


class Plan(NamedTuple):
    photos: set[str]
    doubtful: set[str]  # photos that are named like masks, though no image fits them
    labels: dict[str, list[Label]]
    left_out: dict[str, list[str]]  # by reason
    faults: list[str]


def plan(paths: list[Path], choice: str) -> Plan:
    """Each file's role. The masks are kept in memory, as an archive may hold them before or after their images."""
    found, entries, faults = [], dict[str, coco.Entry](), []
    for member in files(paths):
        found.append(member.name)
        if member.name.lower().endswith(".json") and choice != "none":
            try:
                with archives.naming(member.where):
                    own = coco.entries(member.read())
                entries |= {f"{member.name}/{name}": entry for name, entry in own.items()}
                found[-1:] = [] if own else found[-1:]
            except UserError as error:
                faults.append(str(error))
    pictures = sorted(filter(PICTURE.fullmatch, found))
    like_masks, maps = (names.marked(pictures, role) for role in (names.MASK, names.OTHER_MAP))
    candidates = like_masks | entries.keys()
    if choice == "none":
        like_masks, maps, candidates = set(), set(), set()
    elif choice and not (candidates := names.selected("--masks/" if paths[1:] else choice, [*pictures, *entries])):
        raise UserError(f"--masks {choice} names no masks: it is no folder of them, and part of no path in {paths[0]}")

    photos = {name for name in pictures if name not in like_masks and name not in candidates}
    # Beside image files, an array must be named as an image. Without them, its folder's name will do, or else any.
    called = {name for name in photos if any(names.says(names.IMAGE, part) for part in name[:-4].split("/"))}
    photos = {n for n in photos if not is_array(n) or names.says(names.IMAGE, names.parts(n)[1])} or called or photos
    photos -= names.owners(maps & photos, photos - maps).keys()
    # A mask cannot choose between two images of its name, unless they are copies of one file.
    waiting = {names.parts(name)[1] for name in candidates - names.owners(candidates, photos).keys()}
    photos -= (copied := copies(paths, {name for name in photos if names.parts(name)[1] in waiting}))
    paired = names.pair(candidates, photos, chosen=bool(choice))
    used = {mask for own in paired.values() for mask in own}
    rivals = names.owners(like_masks | candidates, photos).keys()
    doubtful = {
        name for name in like_masks - rivals - used if not is_array(name) and not (choice and name in candidates)
    }

    content = {member.name: zlib.compress(member.read(), 1) for member in files(paths) if member.name in used}
    labels = {image: [(mask, entries.get(mask) or content[mask]) for mask in own] for image, own in paired.items()}
    left_out: dict[str, list[str]] = {}
    for name in sorted({*found, *entries} - photos - doubtful - used):
        kind = f"{PurePosixPath(name).suffix.lower() or 'other'} files"
        reason = "further masks" if name in rivals else "masks that fit no one image" if name in candidates else kind
        left_out.setdefault("copies" if name in copied else reason, []).append(name)
    return Plan(photos | doubtful, doubtful, labels, left_out, faults)


def label_pages(label: Label, count: int, size: tuple[int, int]) -> tuple[list[np.ndarray], bool]:
    """The id maps in one label, for an image file of `count` pages; and whether they are known to be upright."""
    where, content = label
    with archives.naming(where):
        if not isinstance(content, bytes):
            return [coco.as_ids(content, size, where)], False
        if is_array(where):
            array = np.load(io.BytesIO(zlib.decompress(content)))
            return [masks.of_array(page, where) for page in (array if count > 1 else [array])], False
        mask = images.opened(zlib.decompress(content), where)
        tagged = ExifTags.Base.Orientation in mask.getexif()
        ImageOps.exif_transpose(mask, in_place=True)
        return [masks.of_image(page, where) for page in images.pages(mask)], tagged


def masks_of(labels: list[Label], name: str, count: int, size: tuple[int, int], turn: int) -> list[np.ndarray]:
    """An id map for each page of an image, which is stored at `size`, with the orientation tag `turn`."""
    where, (pages, tagged) = labels[0][0], zip(*(label_pages(label, count, size) for label in labels), strict=True)
    maps = [ids for own in pages for ids in own]
    if count == 1 < len(maps):
        if len({ids.shape for ids in maps}) > 1 or any(len(np.unique(ids)) > 2 for ids in maps):
            raise UserError(f"{name} has several masks, such as {where}, and not one for each object")
        maps = [masks.of_planes([ids > 0 for ids in maps], where)]
    if len(maps) != count:
        raise UserError(f"{where} has {len(maps):,} masks for the {count:,} images of {name}")

    def fits(width: int, height: int) -> bool:  # the same proportions, to within a pixel of rounding
        return abs(width * maps[0].shape[0] - height * maps[0].shape[1]) <= max(width, height, *maps[0].shape)

    upright, stored = fits(*size[::-1] if turn > 4 else size), 1 < turn < 9 and not tagged[0] and fits(*size)
    if upright and stored:
        raise UserError(
            f"{name} has an orientation tag and {where} has none, so either may be turned; "
            "give the mask the same tag, or save both upright"
        )
    if not (upright or stored):
        raise UserError(f"{where} and its image have different proportions")
    if stored:
        (mask := Image.fromarray(maps[0])).getexif()[ExifTags.Base.Orientation] = turn
        maps = [np.asarray(ImageOps.exif_transpose(mask))]
    return maps


def look(image: Image.Image) -> int:
    small = np.asarray(image.resize((min(64, image.width), min(64, image.height)), Image.Resampling.NEAREST))
    if not 0.6 < (small[:, 1:] == small[:, :-1]).all(axis=2).mean() < 1 and (small != small[0, 0]).any():
        return PHOTO
    return FLAT_GREY if (small[..., :2] == small[..., 1:]).all() else FLAT


class Decoded(NamedTuple):
    name: str
    pages: list[Arrays]  # none if the file is no image after all
    look: int = PHOTO
    fault: str = ""


def decode(member: Member, labels: list[Label], size: int, content: bytes) -> Decoded:
    if is_array(member.name):
        pages, turn = images.of_array(np.load(io.BytesIO(content))), 1
        image = pages[0] if pages else Image.new("L", (1, 1))
    else:
        image = images.opened(content, member.where)
        if images.is_ours(content):
            return Decoded(member.name, [])
    stored, scenes, looks = image.size, [], PHOTO
    with images.turn(image):
        image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes much faster at a fraction of its size
        for page in pages if is_array(member.name) else images.pages(image):
            turn = 1 if page.format in ("PNG", None) and "exif" not in page.info else page.getexif().get(274, 1)
            scenes.append({"images": images.fit_image(rgb := images.as_rgb(page), size)})
            looks = looks if len(scenes) > 1 else look(rgb)
        try:
            for index, ids in enumerate(masks_of(labels, member.name, len(scenes), stored, turn) if labels else []):
                scenes[index]["masks"] = images.fit_mask(ids, size)
        except UserError as error:
            return Decoded(member.name, scenes, looks, str(error))
    return Decoded(member.name, scenes, looks)


def refuse_unnamed_masks(looks: dict[str, int], labelled: bool) -> None:
    """Flat pictures that have the names of other pictures are probably their masks, whatever they are called."""
    if not labelled and 2 * sum(look > PHOTO and names.says(names.MASK, name) for name, look in looks.items()) > len(
        looks
    ):
        raise UserError(
            f"files such as {min(looks)} may be images, or masks without their images: "
            "give --data the folder that holds both, or --masks none if all are images"
        )
    for least in FLAT_GREY, FLAT:
        flat = {name for name, look in looks.items() if look >= least and not re.search(r"(?i)\.jpe?g$", name)}
        twins = names.owners(flat, looks.keys() - flat) if 0 < len(flat) < len(looks) else {}
        if 2 * len(twins) > len(flat):
            mask, (image, _) = min(twins.items())
            raise UserError(
                f"{mask} may be an image, or the mask of {image}: "
                f"give --masks {names.only_in(mask, image)} if it is a mask, or --masks none if all are images"
            )


def clips(thumbnails: dict[str, np.ndarray]) -> dict[str, str]:
    """The clip of each video frame: numbered files of one name and folder, of which each resembles the next."""
    series: dict[str, list[str]] = {}
    for name in sorted(thumbnails, key=lambda name: (len(name), name)):
        if found := re.fullmatch(r"(.*?)\d+(\D*\.\w+)", name):
            series.setdefault(found[1] + found[2], []).append(name)

    def alike(frames: list[str]) -> bool:
        x = np.array([thumbnails[name].ravel() for name in frames[:100]], float)
        x -= x.mean(axis=1, keepdims=True)
        x /= np.linalg.norm(x, axis=1, keepdims=True) + 1e-9
        return bool(np.median((x[1:] * x[:-1]).sum(axis=1)) > 0.8)

    return {name: clip for clip, frames in series.items() if len(frames) > 1 and alike(frames) for name in frames}


def read(paths: list[Path], size: int, masks: str = "", hold_out: str = "name") -> Iterator[Block]:
    photos, doubtful, labels, left_out, faults = plan(paths, masks)
    identities, looks, thumbnails, example = {}, {}, {}, ""
    jobs = ((m, partial(decode, m, labels.get(m.name, []), size)) for m in files(paths) if m.name in photos)
    for name, pages, flatness, fault in archives.decode_all(jobs):
        faults += [fault] * bool(fault)
        if not pages or (name in doubtful and flatness > PHOTO):
            other = "arrays that are no images" if is_array(name) else "pictures that this project drew"
            left_out.setdefault("masks that fit no one image" if pages else other, []).append(name)
            continue
        looks[name], example = flatness, example or ("masks" in pages[0] and labels[name][0][0]) or ""
        for number, arrays in enumerate(pages):
            if len(pages) > 1:  # a page has no name of its own, so its pixels decide its split
                identities[key := f"{name}#{number:09d}"] = hashlib.sha256(arrays["images"].tobytes()).hexdigest()
            else:
                identities[key := name] = names.identity(name)
                thumbnails[name] = np.asarray(
                    Image.fromarray(arrays["images"][1]).resize((12, 12), Image.Resampling.BOX)
                )
            yield scene(key, **arrays)
    if not masks:
        refuse_unnamed_masks(looks, bool(labels))

    counts = [f"{reason} ({len(own):,}, such as {min(own)})" for reason, own in left_out.items()]
    remarks = [f"left out: {', '.join(counts)}"] * bool(counts)
    if not identities:
        kinds = "PNG, JPEG, BMP, GIF, TIFF, WebP or PPM files, or arrays in .npy or .npz"
        raise UserError(
            "; ".join([f"{paths[0]} holds no images in a format that is read here: export {kinds}", *remarks])
        )
    shared = names.shared_folders(looks)
    if 1 < len(places := Counter("/".join(names.parts(name)[0][: shared + 1]) or "." for name in looks)) <= 6:
        remarks.append(
            "image files are in " + ", ".join(f"{place}/ ({count:,})" for place, count in sorted(places.items()))
        )
    if example:
        remarks.append(f"masks come from files like {example}")
    frames = clips({name: x for name, x in thumbnails.items() if names.named_split(name) in ("", "train")})
    if len({*frames.values()}) >= 3:
        identities |= frames
    splits = names.splits_by_name(identities) if hold_out == "name" else names.splits_by_order(identities)
    if len({(clip, splits[name]) for name, clip in frames.items()}) > len({*frames.values()}):
        remarks.append(
            f"images like {min(frames)} look like frames of one clip, so val and test are not truly held out"
        )
    elif frames:
        remarks.append("each clip of similar frames stays in one split")

    yield [f"{split}/{name}" for name, split in splits.items()], {"renamed": np.array(list(splits), object)}
    yield from (scene(text, remarks=np.zeros(())) for text in remarks)
    yield from (scene(text, faults=np.zeros(())) for text in set(faults))
