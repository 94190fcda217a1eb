"""Small datasets in each official layout, built from the formats' descriptions.

Every scene shows the same two boxes, on a ground whose red channel is the scene's number.
"""

import json

import numpy as np
from PIL import Image

from helpers import coco_string, example, record, runs_of, save


def boxes(height, width, number=0):
    ids = np.zeros((height, width), np.uint8)
    ids[: height // 2, width // 2 : width // 2 + height // 4] = 1
    ids[height // 2 :, width // 2 - height // 4 : width // 2] = 2
    return np.uint8([[number % 256, 90, 90], [250, 0, 0], [0, 0, 250]])[ids], ids


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def objects(**labels):
    return [
        {
            "index": k,
            "3d_coords": [k, 0, 0],
            "pixel_coords": [1, 2, 3],
            "rotation": 9,
            "size": "small",
            "color": "cyan",
            **labels,
        }
        for k in (1, 2)
    ]


def clevrtex(root, numbers=range(4), variant="full"):
    for number in numbers:
        stem = root / f"clevrtex_{variant}/{number // 1000}/CLEVRTEX_{variant}_{number:06d}"
        image, ids = boxes(240, 320, number)
        mask = Image.fromarray(ids)
        mask.putpalette([0, 0, 0, 255, 0, 0, 0, 128, 0])
        save(Image.fromarray(image).convert("RGBA"), stem.with_suffix(".png"))
        save(mask, stem.with_name(stem.name + "_flat.png"))
        save(ids, stem.with_name(stem.name + "_depth_0001.png"))
        write_json(
            stem.with_suffix(".json"),
            {
                "ground_material": "whitemarble",
                "objects": objects(shape="monkey", material="PoliigonFabricUpholsteryMidCenturyPebbles001")[::-1],
            },
        )
    return root


def msn(root):
    for number, view in [(0, 0), (0, 1), (10, 0), (80_000, 0), (80_000, 1), (86_000, 0), (90_000, 0)]:
        image, ids = boxes(240, 320, number)
        save(image, root / f"images/img_{number}_{view}.png")
        save(ids, root / f"masks/masks_{number}_{view}.png")
    np.savez(root / "metadata.npz", shape=np.tile(np.uint8([3, 1, 0, 0]), (90_001, 1)), shape_file=np.array([None]))
    return root


def msn_of_l2c(root):
    for split, number in [("train", 0), ("train", 1), ("val", 2)]:
        image, ids = boxes(240, 320, number)
        np.save(
            save(image, root / f"{split}/00/{number}_image.png").with_name(f"{number}_mask.npy"), ids[..., None] + 1
        )
    return root


def ptr(root, layout="{split}_{kind}"):
    for split, number in [("train", 3), ("train", 70), ("val", 5), ("test", 6)]:
        image, ids = boxes(600, 800, number)
        name = f"PTR_{split}_{number:06d}"
        save(image, root / layout.format(split=split, kind="images") / f"{name}.png")
        runs = [runs_of((ids == k).T.ravel()) for k in (1, 2)]
        things = [
            o | {"obj_mask": {"size": [600, 800], "counts": counts}}
            for o, counts in zip(objects(category="Bed"), (runs[0], coco_string(runs[1])), strict=True)
        ]
        if split != "test":
            write_json(
                root / layout.format(split=split, kind="scenes") / f"{name}.json",
                {"image_filename": f"{name}.png", "objects": things},
            )
    return root


def superclevr(root):
    scenes = []
    for number in 100, 101, 25_000:
        image, ids = boxes(480, 640, number)
        name = save(image, root / f"images/superCLEVR_new_{number:06d}.png").name
        masks = {
            str(k): {"obj": [[1, 1, 9, 9], ",".join(map(str, runs_of(ids.ravel() == k + 1)))], "info": ""}
            for k in (0, 1)
        }
        scenes.append(
            {
                "image_filename": name,
                "obj_mask_box": masks,
                "objects": objects(shape="jet", material="metal", pixel_coords=[[1, 2, 3], [640, 480]]),
            }
        )
    write_json(root / "superCLEVR_scenes.json", {"info": {}, "scenes": scenes})
    return root


def bdd100k(root):
    tags = [("clear", "daytime"), ("clear", "night"), ("rainy", "daytime"), ("clear", "daytime")]
    for split, first in ("train", 0), ("val", 50):
        names = [f"{first + i:08x}-0000abcd.jpg" for i in range(5)]  # the last has no label
        for i, name in enumerate(names):
            save(boxes(72, 128, first + 10 * i)[0], root / f"bdd100k/images/100k/{split}/{name}", quality=95)
        write_json(
            root / f"bdd100k/labels/det_20/det_{split}.json",
            [
                {"name": name, "attributes": {"weather": w, "timeofday": t}}
                for name, (w, t) in zip(names, tags, strict=False)
            ],
        )
    return root


def folder(root, count=3):
    for number in range(count):
        image, ids = boxes(48, 64, number)
        save(image, root / f"images/{number:03d}.png")
        save(ids, root / f"masks/{number:03d}.png")
    return root


def deepmind(root, name):
    clevr = name == "clevr6"
    (image, ids), entities = boxes(*(240, 320) if clevr else (64, 64)), 11 if clevr else 5
    planes = np.uint8(255) * (ids == np.arange(entities)[:, None, None])
    values = dict.fromkeys(
        ["x", "y", "z", "rotation", "shape", "scale", "orientation", "visibility"], np.ones(entities, np.float32)
    )
    values |= dict.fromkeys(["color", "pixel_coords"], np.ones((entities, 3), np.float32))
    values |= dict.fromkeys(["size", "material", "shape", "color"] * clevr, np.ones(entities, np.uint8))
    root.mkdir()
    (root / "file").write_bytes(
        2 * record(example(values | {"image": image, "mask": planes if clevr else planes.transpose(1, 2, 0)}))
    )
    return root / "file"


BUILDERS = {
    "multi-dsprites": lambda root: deepmind(root, "multi-dsprites"),
    "clevr6": lambda root: deepmind(root, "clevr6"),
    "clevrtex": clevrtex,
    "msn": msn,
    "ptr": ptr,
    "super-clevr": superclevr,
    "bdd100k": bdd100k,
    "folder": folder,
    **{f"clevrtex-{v}": lambda root, v=v: clevrtex(root, variant=v) for v in ("outd", "camo", "pbg", "vbg", "grassbg")},
}
