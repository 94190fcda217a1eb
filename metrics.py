"""How well do predicted masks match the true ones, when nobody says which slot is which object?

Every score here is read off one small table for each image, which counts the pixels that true
object i and slot j share. Row 0 is the background.

                 slot 0  slot 1  slot 2
    background      900       0      25        ARI      do pairs of pixels agree on "same" or "apart"?
    object 1          0     100       0        FG-ARI   the same without row 0
    object 2         10       0      90        mBO      each object's best overlap with any slot
                                               mIoU     the same, but no slot may serve two objects

Shapes:  B images   T true ids   K slots   H, W pixels
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from data import Scenes
from support.commands import Trained

# ------------------------------------------------------------------------------------------------
# Segmentation


def contingency(true: Tensor, pred: Tensor) -> Tensor:
    """Id maps (B, H, W) give the tables (B, T, K): in float64 on the CPU, as counts get squared."""
    true, pred = torch.as_tensor(true), torch.as_tensor(pred)
    if true.shape != pred.shape or true.ndim != 3 or true.is_floating_point() or pred.is_floating_point():
        raise ValueError("expected two integer id maps of one shape (B, H, W), "
                         f"got {true.dtype} {tuple(true.shape)} and {pred.dtype} {tuple(pred.shape)}")
    if not true.numel():
        return torch.zeros(len(true), 1, 1, dtype=torch.float64)
    (true, rows), (pred, columns) = small_ids(true.to(pred.device)), small_ids(pred)
    # Number the cells of all the tables; one histogram of those numbers then fills them all.
    first_row = rows * torch.arange(len(true), device=pred.device, dtype=torch.int32)[:, None, None]
    cells = (first_row + true) * columns + pred                             # (B, H, W)
    counts = torch.bincount(cells.flatten(), minlength=len(true) * rows * columns)
    return counts.cpu().view(-1, rows, columns).double()                    # (B, T, K)


def small_ids(ids: Tensor) -> tuple[Tensor, int]:
    """The ids and their count, renumbered if they would make a huge table. 0 stays 0."""
    ids = ids if ids.dtype == torch.uint8 else ids.long()
    low, high = map(int, ids.aminmax())
    if low < 0 or high > 255:
        ids = (ids.unique(return_inverse=True)[1] + 1) * (ids != 0)
        high = int(ids.max())
    return ids.int(), high + 1


def adjusted_rand(table: Tensor) -> Tensor:
    """Hubert and Arabie's index: 1 for the same grouping, 0 for what chance would give."""
    def pairs(count: Tensor) -> Tensor:
        return count * (count - 1) / 2

    in_both = pairs(table).sum(dim=(1, 2))           # pairs of pixels in one object AND in one slot
    in_object = pairs(table.sum(dim=2)).sum(dim=1)
    in_slot = pairs(table.sum(dim=1)).sum(dim=1)
    by_chance = in_object * in_slot / pairs(table.sum(dim=(1, 2)))
    index = (in_both - by_chance) / ((in_object + in_slot) / 2 - by_chance)
    # When no pair disagrees the formula can be 0 / 0 (one object in one slot, or no pixels at all).
    return index.where((in_both != in_object) | (in_both != in_slot), 1.0)  # (B,)


def overlaps(table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The IoU and the cosine of each object's mask with each slot's, and which objects exist."""
    shared, object_area, slot_area = table[:, 1:], table[:, 1:].sum(2, keepdim=True), table.sum(1, keepdim=True)
    iou = shared / (object_area + slot_area - shared).clamp(min=1)          # (B, T - 1, K)
    cosine = shared / (object_area * slot_area).sqrt().clamp(min=1)
    return iou, cosine, object_area[..., 0] > 0


def match(similarity: Tensor) -> Tensor:
    """The one-to-one pairing (B, T, K) of greatest total similarity, by the Hungarian method."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and only needed here

    paired = torch.zeros(similarity.shape, dtype=torch.bool)
    for scores, chosen in zip(similarity.numpy(), paired.numpy(), strict=True):
        chosen[linear_sum_assignment(scores, maximize=True)] = True
    return paired


def matched_iou(table: Tensor) -> Tensor:
    # L2C's code pairs on the cosine and then reports the IoU. It drops objects left without a slot;
    # they score 0 here, or else fewer slots would look better.
    iou, cosine, exists = overlaps(table)
    return (iou * match(cosine)).sum(dim=2)[exists]


def best_iou(table: Tensor) -> Tensor:
    iou, _, exists = overlaps(table)
    return iou.amax(dim=2)[exists]


def ari(true: Tensor, pred: Tensor, foreground: bool = False) -> Tensor:
    """One fraction for each image. With `foreground`, pixels whose true id is 0 are left out."""
    return adjusted_rand(contingency(true, pred)[:, int(foreground):])


def miou(true: Tensor, pred: Tensor) -> Tensor:
    """One fraction for each true object, by image and then by id."""
    return matched_iou(contingency(true, pred))


def mbo(true: Tensor, pred: Tensor) -> Tensor:
    """One fraction for each true object, by image and then by id."""
    return best_iou(contingency(true, pred))


# ------------------------------------------------------------------------------------------------
# Scoring a set of images


class Reading(NamedTuple):
    """What any of the models makes of a batch of images."""

    masks: Tensor         # (B, K, h, w), summing to one over the slots
    slots: Tensor         # (B, K, D)
    error: Tensor | None  # (B,) mean squared error of each reconstruction, in [0, 1] pixels


Reader = Callable[[Tensor], Reading]  # takes uint8 images (B, 3, H, W) on the CPU


def readings(read: Reader, scenes: Scenes, repeats: int = 1) -> Iterator[tuple[Reading, Tensor | None]]:
    """Batch by batch, with the true masks at the size of the predicted ones."""
    torch.manual_seed(0)  # models that sample their slots score the same every time
    batch = 32 if scenes.images.shape[-1] <= 64 else 8
    for first in tqdm([*range(0, len(scenes), batch)] * repeats, "reading scenes", leave=False, delay=5, mininterval=5):
        with torch.no_grad():
            reading = read(scenes.images[first : first + batch])
        true = None if scenes.masks is None else scenes.masks[first : first + batch]
        yield reading, None if true is None else F.interpolate(true[:, None], reading.masks.shape[2:], mode="nearest")[:, 0]


def score(read: Reader, scenes: Scenes, repeats: int = 1) -> dict[str, Any]:
    """ARIs are averaged over images; mIoU and mBO over all objects, as in the papers' code."""
    values: dict[str, list[Tensor]] = {"fg_ari": [], "ari": [], "miou": [], "mbo": []}
    for (masks, _, error), true in readings(read, scenes, repeats):
        confidence, pred = masks.max(dim=1)                                 # (B, h, w)
        # Two signs of collapse that need no labels. Every slot holds a share of everything:
        # confidence near 0. The masks ignore the image: sameness near 100.
        even = 1 / masks.shape[1]
        batch = {"confidence": (confidence.mean(dim=(1, 2)) - even) / (1 - even or 1), "sameness": ari(pred[1:], pred[:-1])}
        if error is not None:
            batch["mse"] = error
        if true is not None:
            table = contingency(true, pred)
            batch |= {"fg_ari": adjusted_rand(table[:, 1:]), "ari": adjusted_rand(table),
                      "miou": matched_iou(table), "mbo": best_iou(table)}
        for name, value in batch.items():
            values.setdefault(name, []).append(value.cpu().double())
    scores: dict[str, Any] = {
        name: torch.cat(parts).mean().item() * (1 if name == "mse" else 100) if sum(map(len, parts)) else None
        for name, parts in values.items()}
    return scores | {"collapsed": scores["confidence"] < 10 or (scores["sameness"] or 0) > 75}


def results(run: Trained, read: Reader, scenes: Scenes, mask: str, repeats: int = 1) -> dict[str, Any]:
    """The scores, with all that is needed to tell whether two of them may be compared."""
    config = run.config
    return {"model": config.model, "preset": config.preset, "seed": config.seed, "step": run.step, "slots": config.slots,
            "parameters": sum(p.numel() for p in run.model.parameters() if p.requires_grad),
            "trained_on": f"{config.dataset} ({config.source}), {config.split}",
            "dataset": scenes.dataset, "source": scenes.source, "split": scenes.split, "images": len(scenes),
            "mask": mask, "repeats": repeats, **score(read, scenes, repeats)}
