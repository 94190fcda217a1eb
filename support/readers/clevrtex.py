"""CLEVRTex (Karazija et al. 2021), in its original release: for each scene a PNG, a mask and a JSON."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from support.datasets import archives, images
from support.datasets.cache import Block, key
from support.readers import code, image_scene, once, optional, scene, table

CROP = 0.8  # the official loader keeps the central 192 of 240 rows
SHAPES = "cube cylinder monkey sphere cone icosahedron teapot torus"  # the last four are outd's
COLOURS = "red cyan green blue brown gray purple yellow"
# In sorted order, without their prefix "poliigon".
MATERIALS = """
bricks01 bricksflemishred001 brickspaintedwhite001 carpettwistnatural001 chainmailcopperroundedthin001
citystreetasphaltgenericcracked002 citystreetroadasphalttwolaneworn001 cliffjagged004 cobblestonearches002
concretewall001 fabricdenim003 fabricfleece001 fabricleatherbuffalorustic001 fabricrope001
fabricupholsterybrightanglepattern001 groundclay002 grounddirtforest014 grounddirtrocky002 groundforest003
groundforest008 groundforestmulch001 groundforestroots001 groundmoss001 groundsnowpitted003 groundtiretracks001
interiordesignrugstarrynight001 marble062 marble13 metalcorrodedheavy001 metalcorrugatedironsheet002
metaldesignerweavesteel002 metalpanelrectangular001 metalspottydiscoloration001 metalstainlesssteelbrushed
plaster07 plaster17 roadcityworn001 rooftilesterracotta004 rustmixedonpaint012 rustplain007
solarpanelspolycrystallinetypebframedclean001 stonebricksbeige015 stonemarblecalacatta004
terrazzovenetianmattewhite001 tiles05 tilesmarblechevroncreamgrey001 tilesmarblesagegreenbrickbondhoned001
tilesonyxopaloblack001 tilesrectangularmirrorgray001 wallmedieval003 waterdropletsmixedbubbled001 woodfinedark004
woodflooring044 woodflooring061 woodflooringmahoganyafricansanded001 woodflooringmerbaubrickbondnatural001
woodplanks028 woodplanksworn33 woodquarteredchiffon001 whitemarble rubber mymetal tabularasa
""".split()
MATERIAL_IDS = {name: index for index, name in enumerate(MATERIALS)}
# The generator has since renamed one (its ERRATA.md).
MATERIAL_IDS["fabricupholsterymidcenturypebbles001"] = MATERIAL_IDS["fabricupholsterybrightanglepattern001"]


def material(name: str) -> int:
    """0 to 59; 60 to 62 for the plain ones of vbg and pbg; -1 for outd's new ones."""
    return MATERIAL_IDS.get(name.lower().removeprefix("poliigon"), -1)


def mask_scene(name: str, where: str, size: int, content: bytes) -> Block:
    mask = images.opened(content, where)
    if mask.mode not in ("P", "L"):  # the palette's index is the object's; its colour means nothing
        raise ValueError(f"a mask must be a palette PNG, not {mask.mode}")
    return scene(name, masks=images.fit_mask(np.asarray(mask), size, CROP))


def label_scene(name: str, variant: str, content: bytes) -> Block:
    labels = json.loads(content)
    objects = sorted(labels["objects"], key=lambda o: o["index"])
    if [o["index"] for o in objects] != list(range(1, len(objects) + 1)):
        raise ValueError("its objects are not numbered from 1")
    columns = {
        "shape": [code(SHAPES, o["shape"]) for o in objects],
        "material": [material(o["material"]) for o in objects],
        "size": [code("small medium large", o["size"]) for o in objects],
        "rotation": [o["rotation"] for o in objects],
        "position": [o["3d_coords"] for o in objects],
        "pixel_coords": [o["pixel_coords"] for o in objects],
    }
    if variant == "vbg":  # the others write a colour too, but never render it
        columns["color"] = [code(COLOURS, o["color"]) for o in objects]
    arrays = table(11, **columns)
    arrays["material"][0] = material(labels["ground_material"])
    return scene(name, **arrays)


def read(paths: list[Path], size: int, variant: str) -> Iterator[Block]:
    def decoder(name: str, suffix: str, where: str) -> partial[Block]:
        if suffix == ".png":
            return partial(image_scene, name, where, size, share=CROP)
        decode = partial(label_scene, name, variant) if suffix == ".json" else partial(mask_scene, name, where, size)
        return partial(optional, where, decode)

    files = once(paths, rf"CLEVRTEX_{variant}_(\d{{6}})(\.png|_flat\.png|\.json)")
    return archives.decode_all((file, decoder(key(int(m[1])), m[2].lower(), file.where)) for m, file in files)
