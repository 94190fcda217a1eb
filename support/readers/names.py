"""What the paths of a user's files say: which are masks, whose they are, and which images are held out.

No layout is known by name. A path is cut into words, so `PedMasks/Ped007_mask.png` is ped, masks, ped, 7, mask.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePosixPath

from support import UserError

Words = tuple[str, ...]
MASK = re.compile(
    r"(?!un)[a-z]*(mask|label|annot|segmentation|truth|trimap|instance)(?!l?ed)[a-z]*"
    r"|anno?s?|seg(m|s|maps?)?|gts?|inst|mattes?|targets?"
)
IMAGE = re.compile(r"[a-z]*(image|img)[a-z]*|leftimg8bit|rgba?|photos?|pictures?|frames?|inputs?|raw")
OTHER_MAP = re.compile(r"depths?|disparity|albedo|normals|flow")
INSTANCES = re.compile(r"inst|object")
SPLITS = {"train": "train(ing|val)?", "val": "val(id(ation)?)?|dev|eval(uation)?", "test": "test(ing)?|ts|h[oe]ldout"}


@lru_cache(1 << 16)
def words(text: str) -> Words:
    found = []
    for token in re.findall(r"[^\W_]+", text):
        plain = re.fullmatch(r"[0-9]*[A-Za-z]*[0-9]*", token)  # a hash stays whole
        found += re.findall(r"\d+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", token) if plain else [token]
    return tuple(word.lstrip("0") or "0" if word.isdigit() else word.lower() for word in found)


def says(pattern: re.Pattern[str], text: str) -> bool:
    return any(map(pattern.fullmatch, words(text)))


def parts(name: str) -> tuple[list[str], str]:
    """The folders and the stem."""
    *folders, file = name.split("/")
    return folders, file.rpartition(".")[0] or file


@lru_cache(1 << 16)
def core(text: str) -> Words:
    """The words that name a scene, and not the file's role."""
    return tuple(w for w in words(text) if not any(role.fullmatch(w) for role in (MASK, IMAGE, OTHER_MAP)))


def shared_folders(names: Iterable[str]) -> int:
    """How many folders deep all these files lie together."""
    levels = zip(*(parts(name)[0] for name in names), strict=False)
    return len([*takewhile(lambda level: len({*level}) == 1, levels)])


def marked(names: list[str], role: re.Pattern[str]) -> set[str]:
    """The files whose stem, or else whose deepest folder with any role, has this one. What all share says nothing."""
    shared = shared_folders(names)

    def has_role(name: str) -> bool:
        folders, stem = parts(name)
        telling = [folder for folder in folders[shared:] if says(role, folder) or says(IMAGE, folder)]
        return says(role, stem) or any(says(role, folder) for folder in telling[-1:])

    found = set(filter(has_role, names))
    return found if len(found) < len(names) else set()


def owners(masks: Iterable[str], images: Iterable[str]) -> dict[str, tuple[str, Words]]:
    """For each mask that fits exactly one image: that image, and the words by which the mask's stem is longer."""
    masks, images = list(masks), list(images)
    # A folder's word that only masks or only images have, such as JPEG, cannot tell scenes apart.
    theirs, ours = ({word for name in names for word in core(name.rpartition("/")[0])} for names in (masks, images))
    both = theirs & ours

    def place(name: str) -> Words:
        return tuple(dict.fromkeys(word for word in core(name.rpartition("/")[0]) if word in both))

    def stem(name: str) -> Words:
        folders, own = parts(name)
        return () if core(own) in map(core, folders) else core(own)  # as in `scene7/images/scene7.png`

    # A last word that every image has, such as the channel in `case_7_0000`, is no part of a scene's name.
    suffixed = {*images} if len({stem(image)[-1:] for image in images}) == 1 < len(images) else set()
    rules: list[Callable[[str], tuple[Words, Words]]] = [
        lambda name: (place(name), stem(name)),
        lambda name: ((), core(parts(name)[1]) or (name,)),
        lambda name: (place(name), stem(name)[: -1 if name in suffixed else None] or (name,)),
        lambda name: (place(name), tuple(filter(str.isdigit, stem(name))) or (name,)),
        lambda name: (place(name), () if name.endswith(".npy") else (name,)),  # the arrays of one .npz file
    ]
    best: dict[str, tuple[str, Words]] = {}
    for rule in rules:  # each looser than the last, and only tried if most masks are still without an image
        index: dict[tuple[Words, Words], list[str]] = {}
        for image in images:
            index.setdefault(rule(image), []).append(image)
        found = {}
        for mask in masks:
            where, own = rule(mask)
            length = next((n for n in range(len(own), -1, -1) if (where, own[:n]) in index), None)
            if length is not None and len(fitting := index[where, own[:length]]) == 1:
                found[mask] = fitting[0], own[length:]
        if 2 * len(best := max(best, found, key=len)) >= len(masks):
            break
    return best


def selected(text: str, names: list[str]) -> set[str]:
    """What `--masks TEXT` picks: the paths in which a folder or file begins so, or else those that have it anywhere."""
    text = text.lower().replace("\\", "/").removeprefix("./")
    return {n for n in names if f"/{text}" in f"/{n.lower()}"} or {n for n in names if text in n.lower()}


def only_in(name: str, other: str) -> str:
    """A value for --masks that selects this file and not the other."""
    pieces = [*(f"{folder}/" for folder in parts(name)[0]), *re.findall(r"[_.-]?[^\W\d_]+", name)]
    return next((piece for piece in pieces if selected(piece, [name, other]) == {name}), name)


def pair(masks: Iterable[str], images: Iterable[str], chosen: bool) -> dict[str, list[str]]:
    """Each image's masks: one, or a file for each object. Unless the user has `chosen`, two kinds are one too many."""
    found = owners(masks, images)

    def kind(mask: str) -> Words:
        """What is left of its path without the scene's name and the object's number."""
        (image, extra), (folders, stem) = found[mask], parts(mask)
        known = words(image.rpartition("/")[0])
        own = [word for word in words(stem) if word.isalpha() and (word in extra or word not in core(stem))]
        return *(word for word in words("/".join(folders)) if word not in known), *own, PurePosixPath(mask).suffix

    kinds, paired, beaten = {mask: kind(mask) for mask in found}, dict[str, list[str]](), set[Words]()
    exact = {kinds[mask] for mask, (_, extra) in found.items() if not any(map(str.isdigit, extra))}
    for mask, (image, extra) in sorted(found.items()):
        # Beside `masks/a.png`, a `masks/a_2.png` has lost its own image, and is no plane of `a`.
        if not (kinds[mask] in exact and any(map(str.isdigit, extra))):
            paired.setdefault(image, []).append(mask)
    for image, own in paired.items():
        rivals = {kinds[mask]: mask for mask in own}
        if len(rivals) > 1 and not chosen:
            if len(instances := [k for k in rivals if INSTANCES.search(" ".join(k))]) != 1:
                a, b, *_ = rivals.values()
                raise UserError(
                    f"both {a} and {b} may be the mask of {image}: choose with --masks {only_in(a, b)} or --masks "
                    f"{only_in(b, a)}, or give a text that both have if each file holds one object"
                )
            beaten |= rivals.keys() - instances  # instances before classes
    return {image: kept for image, own in paired.items() if (kept := [m for m in own if kinds[m] not in beaten])}


def named_split(name: str) -> str:
    """The split that the first such folder names, however it is spelled: `val2017`, `Test Set`, `held-out`."""
    folders, stem = parts(name.partition("#")[0] if ".npy#" in name else name)
    for folder in [*folders, *[stem] * (".npy" in name)]:
        text = " ".join(words(folder)).replace("ld out", "ldout")
        found = [split for split, word in SPLITS.items() if re.search(rf"\b({word})(set|data|images|imgs)?\b", text)]
        if len(found) == 1:
            return found[0]
    return ""


def identity(name: str) -> str:
    """What decides an image's split. It stays as other files come and go, and as this one moves into `images/`."""
    folders, stem = parts(name)
    nearest = [folder for folder in folders if core(folder) and not named_split(f"{folder}/")][-1:]
    return "/".join([*nearest * all(map(str.isdigit, core(stem))), stem])


def lottery(identities: set[str], lacking: list[str]) -> dict[str, str]:
    """A tenth for each lacking split, by hash. A small set gives up its lowest hashes, so that none stays empty."""
    draws = sorted((hashlib.sha256(text.encode(errors="replace")).digest(), text) for text in identities)
    splits, first = dict.fromkeys(identities, "train"), 0
    for tenths, split in enumerate(lacking, 1):
        stop = min(max(first + 1, sum(10 * draw[0] < 256 * tenths for draw, _ in draws)), len(draws) - 1)
        splits |= {text: split for _, text in draws[first:stop]}
        first = max(first, stop)
    return splits


def splits_by_name(identities: dict[str, str]) -> dict[str, str]:
    """Folders decide. Each split that has none takes its share of the training images."""
    named = {name: named_split(name) for name in identities}
    if len({*named.values()}) == 1 and shared_folders(named):
        # An archive of `my test photos/` says nothing by the name of its one folder.
        named = {name: named_split(name.partition("/")[2]) or exact_split(name) for name in named}
    pool = {name: text for name, text in identities.items() if named[name] in ("", "train")}
    drawn = lottery({*pool.values()}, [split for split in ("test", "val") if split not in named.values()])
    return named | {name: drawn[text] for name, text in pool.items()}


def exact_split(name: str) -> str:
    known = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
    return next((known[folder] for folder in name.lower().split("/")[:-1] if folder in known), "train")


def splits_by_order(names: Iterable[str]) -> dict[str, str]:
    """The split of runs with `--hold-out order`: one image in ten, in name order."""
    named = {name: exact_split(name) for name in sorted(names)}
    lacking = [split for split in ("test", "val") if split not in named.values()]
    pool = [name for name, split in named.items() if split == "train"]
    return named | {name: split for first, split in enumerate(lacking, 1) for name in pool[first::10]}
