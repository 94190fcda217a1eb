"""How well do predicted masks match the true ones, when nobody says which slot is which object?

Every score here is read off one small table for each image, which counts the pixels that true
object i and slot j share. Row 0 is the background. Unlabelled pixels, whose true id is 255, are not counted.

                 slot 0  slot 1  slot 2
    background      900       0      25        ARI      do pairs of pixels agree on "same" or "apart"?
    object 1          0     100       0        FG-ARI   the same without row 0
    object 2         10       0      90        mBO      each object's best overlap with any slot
                                               mIoU     the same, but no slot may serve two objects

Below the scores come the probes, which ask what a slot knows, and the papers' tables.

    python metrics.py runs/*

Shapes:  B images   T true ids   K slots   D numbers a slot   H, W or P pixels   M objects
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from data import UNLABELLED, Scenes, seen_in_training
from support import UserError, note
from support.interface import cli, reports
from support.training import checkpoints
from support.training.trained import FromRun, resized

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
    labelled = (true := true.to(pred.device)) != UNLABELLED
    (true, rows), (pred, columns) = small_ids(true * labelled), small_ids(pred)
    true, rows = (true + 1) * labelled, rows + 1  # unlabelled pixels get a first row, which is then left out
    # Number the cells of all the tables; one histogram of those numbers then fills them all.
    first_row = rows * torch.arange(len(true), device=pred.device, dtype=torch.int32)[:, None, None]
    cells = (first_row + true) * columns + pred                             # (B, H, W)
    counts = torch.bincount(cells.flatten(), minlength=len(true) * rows * columns)
    return counts.cpu().view(-1, rows, columns)[:, 1:].double()             # (B, T, K)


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
    """The IoU and the cosine similarity of each object's mask with each slot's, and which objects exist."""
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
    # L2C's code pairs on the cosine similarity and then reports the IoU. It drops objects left without
    # a slot; they score 0 here, or else fewer slots would look better.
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
    """Batch by batch, with the true masks (B, H, W). Own images have no protocol to follow, and get full-size masks."""
    torch.manual_seed(0)  # so that a model that samples its slots scores the same every time
    batch = min(32, max(8, 65_536 // scenes.images[0, 0].numel()))  # more pixels at once would leave a CPU's caches
    for first in tqdm([*range(0, len(scenes), batch)] * repeats, "reading scenes", leave=False, delay=5, mininterval=5):
        with torch.no_grad():
            reading = read(scenes.images[first : first + batch])
        if scenes.source == "own":
            reading = reading._replace(masks=resized(reading.masks, scenes.images.shape[2:]))
        yield reading, None if scenes.masks is None else scenes.masks[first : first + batch]


def reduced(true: Tensor, masks: Tensor) -> Tensor:
    """L2C's code scores on the attention's coarse grid, and takes the true id at the corner of each cell."""
    return F.interpolate(true[:, None], masks.shape[2:], mode="nearest")[:, 0]


def against(true: Tensor, pred: Tensor) -> dict[str, Tensor]:
    """The scores of a batch. A scene without objects has no FG-ARI: it would give any model 100."""
    table, whole = contingency(reduced(true, pred[:, None]), pred), contingency(true, torch.zeros_like(true))
    # As in L2C's code, an object too small to show on the coarse grid still counts, and scores 0.
    vanished = torch.zeros(int(whole[:, 1:].count_nonzero() - table[:, 1:].sum(dim=2).count_nonzero()))
    return {"fg_ari": adjusted_rand(table[:, 1:])[table[:, 1:].sum(dim=(1, 2)) > 0],
            "ari": adjusted_rand(table)[table.sum(dim=(1, 2)) > 0],
            "miou": torch.cat([matched_iou(table), vanished]), "mbo": torch.cat([best_iou(table), vanished])}


def score(read: Reader, scenes: Scenes, repeats: int = 1) -> dict[str, Any]:
    """ARIs are averaged over images; mIoU and mBO over all objects, as in the papers' code."""
    values: dict[str, list[Tensor]] = {"fg_ari": [], "ari": [], "miou": [], "mbo": []}
    for (masks, _, error), true in readings(read, scenes, repeats):
        largest, pred = masks.max(dim=1)                                    # (B, h, w)
        # Two signs of collapse that need no labels. If every slot holds a share of everything, the
        # confidence is near 0. If the masks ignore the image, the sameness is near 100.
        even = 1 / masks.shape[1]
        batch = {"confidence": (largest.mean(dim=(1, 2)) - even) / (1 - even or 1),
                 "sameness": ari(pred[1:], pred[:-1])}
        if error is not None:
            batch["mse"] = error
        if true is not None:
            batch |= against(true, pred)
        for name, value in batch.items():
            values.setdefault(name, []).append(value.cpu().double() * (1 if name == "mse" else 100))
    scores: dict[str, Any] = {name: torch.cat(parts).mean().item() if sum(map(len, parts)) else None
                              for name, parts in values.items()}
    labelled, with_objects = (sum(map(len, values[name])) // repeats for name in ("ari", "fg_ari"))
    return scores | {"collapsed": scores["confidence"] < 10 or (scores["sameness"] or 0) > 75,
                     "labelled_images": labelled, "empty_images": labelled - with_objects}


def check_memorising(loss: Callable[[Tensor], float], training: Tensor, held_out: Tensor) -> None:
    """Say so if a model draws its training images far better than new ones."""
    losses = []
    for images in training, held_out:
        torch.manual_seed(0)
        losses.append(loss(images[:: -(-len(images) // 32)]))
    if losses[1] > 2 * losses[0]:
        note(f"the model has partly memorised its {len(training):,} training images: its loss is {losses[0]:.2g} on "
             f"them, but {losses[1]:.2g} on held-out ones")


def describe(run: FromRun, scenes: Scenes, mask: str) -> dict[str, Any]:
    """What goes with every result, so that one can tell whether two of them may be compared."""
    c, seen = run.config, seen_in_training(run.config, run.origin, scenes)
    return {
        "model": c.model, "preset": c.preset, "changes": run.changes, "seed": c.seed, "step": run.step,
        "parameters": run.trainable, "trained_on": f"{c.dataset} ({c.source}), {c.split}",
        "training_fingerprint": run.origin.fingerprint, "init_fingerprint": run.origin.init,
        "dataset": scenes.dataset, "source": scenes.source, "split": scenes.split, "images": len(scenes),
        "size": c.size, "mask": mask, "fingerprint": scenes.fingerprint, "masks_fingerprint": scenes.masks_fingerprint,
        "seen_images": seen, "seen_in_training": None if seen is None else seen > 0,
    }


# ------------------------------------------------------------------------------------------------
# Probes: what does a slot know about its object?


class Probe(NamedTuple):
    """A small MLP that learns one property of an object from its frozen slot."""

    hidden: tuple[int, ...]
    leak: float  # the ReLU's slope below zero
    steps: int
    batch: int  # objects in a step


DISA_PROBE = Probe((256,), 0.01, 10_000, 192)     # appendix D.2: 64 images, here of 3 objects each
L2C_PROBE = Probe((196, 196, 196), 0, 4000, 256)  # appendix B.6, with the steps of LSD's code


def objects(read: Reader, scenes: Scenes, *,
            one_to_one: bool, background: bool = False) -> tuple[Tensor, dict[str, Tensor]]:
    """The slot (M, D) and the properties (M, ...) of each true object that has pixels and a slot.

    In DISA an object takes the slot whose soft mask is most like it. L2C pairs hard masks `one_to_one`.
    """
    if scenes.masks is None or "shape" not in scenes.properties:
        raise UserError(f"a probe needs masks and properties, which these {scenes.dataset} scenes lack")
    ids, slots, found = torch.arange(scenes.properties["shape"].shape[1]), [], []
    for reading, true in readings(read, scenes):
        assert true is not None
        true = reduced(true, reading.masks)
        masks = reading.masks.cpu().flatten(2)                              # (B, K, P)
        if one_to_one:
            masks = F.one_hot(masks.max(dim=1).indices, masks.shape[1]).mT.float()
        planes = (true.flatten(1)[:, None] == ids[:, None]).float()         # (B, T, P)
        planes[:, 0] *= background
        exists = planes.any(dim=2)                                          # (B, T)
        liking = F.normalize(planes, dim=2) @ F.normalize(masks, dim=2).mT  # (B, T, K) cosine similarities
        if one_to_one:
            liking = match(liking + exists[..., None]).float()              # objects that exist choose first
        found.append(exists & liking.any(dim=2))
        slots.append(reading.slots.cpu().take_along_dim(liking.argmax(dim=2, keepdim=True), dim=1)[found[-1]])
    return torch.cat(slots), {name: values[torch.cat(found)] for name, values in scenes.properties.items()}


def standardised(slots: Tensor, train: int) -> Tensor:
    """A probe can miss what is stored in tiny numbers, so each is given deviation 1 over the first `train` objects."""
    return (slots - slots[:train].mean(dim=0)) / slots[:train].std(dim=0, correction=0).clamp(min=1e-12)


def probe(recipe: Probe, inputs: list[Tensor], labels: Tensor, train: int) -> list[dict[str, float]]:
    """A network for each of R inputs (M, D) learns from the first `train` objects, and is scored on the rest.

    Labels are classes (M,) or numbers (M, n). The networks share nothing, but train as one batch of matrix products.
    """
    if not 0 < train < len(labels):
        raise UserError("a probe needs more scenes than these")
    torch.manual_seed(0)
    if classes := labels.ndim == 1:
        names, labels = labels.unique(return_inverse=True)
    slots = nn.utils.rnn.pad_sequence([x.T for x in inputs], batch_first=True).mT.contiguous()  # (R, M, widest D)
    widths, layers = [*recipe.hidden, len(names) if classes else labels.shape[1]], []
    for alike in zip(*([nn.Linear(*sides) for sides in pairwise([x.shape[1], *widths])] for x in inputs), strict=True):
        weight = nn.utils.rnn.pad_sequence([layer.weight.T for layer in alike], batch_first=True)  # (R, in, out)
        layers.append((nn.Parameter(weight), nn.Parameter(torch.stack([layer.bias[None] for layer in alike]))))

    def net(x: Tensor) -> Tensor:
        for index, (weight, bias) in enumerate(layers):
            x = torch.baddbmm(bias, F.leaky_relu(x, recipe.leak) if index else x, weight)
        return x                                                            # (R, objects, outputs)

    adam = torch.optim.Adam([part for layer in layers for part in layer], 1e-3, fused=True)
    for batch in torch.randint(train, (recipe.steps, recipe.batch)):
        guess, true = net(slots[:, batch]), labels[batch].expand(len(slots), *[-1] * labels.ndim)
        adam.zero_grad()
        (F.cross_entropy(guess.mT, true) if classes else F.mse_loss(guess, true)).backward()  # Adam ignores the 1 / R
        adam.step()

    guesses, true = net(slots[:, train:]).detach(), labels[train:]
    if classes:
        return [{"accuracy": 100 * (guess.argmax(dim=1) == true).float().mean().item(), "chance": 100 / len(names)}
                for guess in guesses]

    def r2(guess: Tensor, axis: int) -> float:
        """1 is perfect; 0 is no better than the mean."""
        error, spread = (guess - true).square().sum(axis), (true - true.mean(axis, keepdim=True)).square().sum(axis)
        return (1 - error / spread)[spread > 0].mean().item()

    # DISA's code takes R^2 across the three colour values of each object, rather than across objects.
    return [{"mse": F.mse_loss(guess, true).item(), "r2": r2(guess, 0)}
            | ({"r2_per_object": r2(guess, 1)} if true.shape[1] == 3 else {}) for guess in guesses]


# ------------------------------------------------------------------------------------------------
# The papers' tables. These figures are quoted: official data, the papers' recipes, and none measured here.

# Majellaro et al. 2025, Tables 1 and 2: FG-ARI, ARI and MSE x 10^4, as mean and deviation over 3 seeds.
DISA_TABLE = {
    "tetrominoes": dict(sa="98.4 ± 0.5, 42.7 ± 3.2, 6.87 ± 1.99", isa="99.3 ± 0.3, 99.1 ± 0.5, 6.30 ± 3.33",
                        disa="94.4 ± 3.6, 96.7 ± 2.0, 2.67 ± 0.97"),
    "multi-dsprites": dict(sa="55.8 ± 26.0, 43.4 ± 38.5, 22.90 ± 19.11", isa="71.0 ± 5.5, 97.2 ± 0.9, 4.57 ± 1.88",
                           disa="90.5 ± 1.0, 98.9 ± 0.1, 2.20 ± 0.08"),
    "clevr6": dict(sa="92.1 ± 0.4, 92.8 ± 1.3, 5.90 ± 0.50", isa="93.9 ± 0.4, 84.1 ± 2.0, 6.03 ± 0.26",
                   disa="97.0 ± 0.2, 96.3 ± 0.1, 2.10 ± 0.08"),
    "clevrtex": dict(sa="64.2 ± 14.6, 16.4 ± 6.9, 60.90 ± 1.92", isa="71.3 ± 1.8, 23.5 ± 3.6, 37.70 ± 0.78",
                     disa="79.2 ± 0.2, 32.2 ± 10.0, 41.37 ± 1.24")}
# Jung et al. 2024, Table 1: FG-ARI, mIoU and mBO.
L2C_TABLE = {
    "clevrtex": dict(slate="71.29, 52.04, 52.17", lsd="76.44, 72.32, 72.44", l2c="93.06, 74.82, 75.36"),
    "msn": dict(slate="70.44, 15.55, 15.64", lsd="67.72, 15.39, 15.46", l2c="89.8, 59.21, 59.4"),
    "ptr": dict(slate="91.25, 14.1, 14.22", lsd="61.1, 10.18, 10.33", l2c="90.65, 40.89, 41.45"),
    "super-clevr": dict(slate="43.73, 29.12, 29.49", lsd="54.79, 14.12, 14.43", l2c="63.08, 47.17, 48.03")}
# Which masks were scored tells the two papers apart.
TABLES = {"decoder": (("fg_ari", "ari", "mse"), DISA_TABLE), "attention": (("fg_ari", "miou", "mbo"), L2C_TABLE)}


@cli.plain_errors()
def main() -> None:
    parser = cli.Parser("metrics.py", "Print the papers' tables from your runs, with whatever `eval` saved in them.")
    parser.add_argument("runs", nargs="+", type=checkpoints.find, metavar="RUN", help="These are run folders.")
    for title, runs in reports.tables(parser.parse_args().runs):
        (columns, published), dataset = TABLES[runs[0]["mask"]], runs[0]["dataset"]
        split = "test" if runs[0]["mask"] == "decoder" else "l2c-val" if dataset == "clevrtex" else "val"  # the paper's
        print(title, reports.markdown(runs, columns, published.get(dataset, {}), split), sep="\n\n", end="\n\n")


if __name__ == "__main__":
    main()
