import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

import data
import metrics

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@st.composite
def id_maps(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    shape = draw(st.integers(1, 3)), draw(st.integers(1, 9)), draw(st.integers(1, 9))
    true, noise = (rng.integers(draw(st.integers(1, 5)), size=shape) for _ in range(2))
    pred = np.where(rng.random(shape) < draw(st.sampled_from([0, 0.7, 1])), (true + 1) % 5, noise)
    return torch.from_numpy(true * draw(st.sampled_from([1, 50, 10**9]))), torch.from_numpy(pred)


def assert_ari_agrees(true, pred):
    pairs = list(zip(true.numpy(), pred.numpy(), strict=True))
    np.testing.assert_allclose(
        metrics.ari(true, pred), [adjusted_rand_score(t.ravel(), p.ravel()) for t, p in pairs], atol=1e-9
    )
    np.testing.assert_allclose(
        metrics.ari(true, pred, True), [adjusted_rand_score(t[t > 0], p[t > 0]) for t, p in pairs], atol=1e-9
    )


@seeded
@given(id_maps())
def test_ari_is_scikit_learns(maps):
    assert_ari_agrees(*maps)


@pytest.mark.parametrize(
    "true, pred",
    [
        ([1, 1, 1], [0, 0, 0]),
        ([1, 1, 1], [0, 1, 1]),
        ([0, 0, 0], [0, 1, 2]),
        ([1], [3]),
        ([0, 1, 0], [2, 2, 2]),
        ([1, 1, 2], [9, 9, 4]),
        ([1, 2, 3, 4], [0, 0, 1, 1]),
        ([1, 2, 3], [3, 2, 1]),
    ],
)
def test_ari_in_corner_cases(true, pred):
    assert_ari_agrees(torch.tensor([[true]]), torch.tensor([[pred]]))


def test_ari_of_large_images_under_autocast():
    true = (
        torch.randint(11, (2, 8, 8), generator=torch.Generator().manual_seed(0))
        .byte()
        .repeat_interleave(16, 1)
        .repeat_interleave(16, 2)
    )
    with torch.autocast("cpu"):
        assert_ari_agrees(true, true.roll(3, 1))


@seeded
@given(id_maps())
def test_overlaps_against_trying_every_pairing(maps):
    mious, mbos = iter(metrics.miou(*maps).tolist()), iter(metrics.mbo(*maps).tolist())
    for true, pred in zip(*(m.numpy() for m in maps), strict=True):
        objects, slots = [true == i for i in np.unique(true) if i], [pred == k for k in range(5)]
        iou = [[(o & s).sum() / (o | s).sum() for s in slots] for o in objects]
        cosine = [[(o & s).sum() / max(1, o.sum() * s.sum()) ** 0.5 for s in slots] for o in objects]
        assert [next(mbos) for _ in objects] == pytest.approx([max(row) for row in iou])
        totals = {p: sum(cosine[i][k] for i, k in enumerate(p)) for p in itertools.permutations(range(5), len(objects))}
        ours = pytest.approx([next(mious) for _ in objects])
        assert any(
            [iou[i][k] for i, k in enumerate(p)] == ours
            for p, total in totals.items()
            if total > max(totals.values()) - 1e-9
        )
    assert next(mious, None) is None and next(mbos, None) is None


def test_an_object_without_a_slot_scores_zero():
    true, pred = torch.tensor([[[1, 1, 1, 2]]]), torch.zeros(1, 1, 4, dtype=torch.long)
    assert metrics.miou(true, pred).tolist() == [0.75, 0]
    assert metrics.mbo(true, pred).tolist() == [0.75, 0.25]


def test_published_values(samples):
    expected = np.load(samples / "metrics_expected.npz")
    true, pred = torch.from_numpy(expected["true"]), torch.from_numpy(expected["pred"])
    np.testing.assert_allclose(metrics.ari(true, pred), expected["ari"], atol=1e-12)
    np.testing.assert_allclose(metrics.ari(true, pred, foreground=True), expected["fg_ari"], atol=1e-12)
    assert metrics.miou(true, pred).mean() == pytest.approx(expected["miou"], abs=1e-6)
    assert metrics.mbo(true, pred).mean() == pytest.approx(expected["mbo"], abs=1e-6)


def test_soft_masks_are_refused():
    with pytest.raises(ValueError, match="integer id maps"):
        metrics.ari(torch.zeros(1, 2, 2).long(), torch.rand(1, 2, 2))


@pytest.mark.parametrize("kind, collapsed", [("true", False), ("stripes", True), ("even", True)])
def test_collapse_is_seen_without_labels(records, kind, collapsed):
    scenes = data.load("tetrominoes", "all", records)
    ids = (
        (torch.arange(35) // 9 + torch.arange(24)[:, None, None]).expand(-1, 35, -1) % 4
        if kind == "stripes"
        else scenes.masks.long()
    )
    masks = (torch.nn.functional.one_hot(ids).movedim(-1, 1) * (0.1 if kind == "even" else 10.0)).softmax(dim=1)
    scenes.masks = None
    scores = metrics.score(lambda _: metrics.Reading(masks, None, None), scenes)
    assert scores["collapsed"] is collapsed and scores["fg_ari"] is None


def scored(true, pred):
    """The scores of a model that answers `pred`."""
    true, masks = torch.as_tensor(true).byte(), torch.eye(4)[torch.as_tensor(pred)].movedim(-1, 1)
    scenes = data.Scenes(torch.zeros(len(true), 3, *true.shape[1:]), true, {}, "ptr", "official", "val")
    return metrics.score(lambda _: metrics.Reading(masks, None, None), scenes)


def test_unlabelled_pixels_count_in_no_score():
    scores = scored([[[0, 255], [1, 2]], [[255, 255], [255, 255]]], [[[3, 1], [1, 2]], [[0, 1], [2, 3]]])
    assert [scores[name] for name in ("fg_ari", "ari", "miou", "mbo", "labelled_images")] == [100, 100, 100, 100, 1]


def test_a_scene_without_objects_has_no_fg_ari():
    scores = scored([[[1, 1], [2, 2]], [[0, 0], [0, 0]]], np.zeros((2, 2, 2), int))
    assert (scores["fg_ari"], scores["empty_images"]) == (0, 1)


def test_an_object_that_vanishes_on_the_coarse_grid_scores_zero():
    true = [[[1, 1, 0, 0], [1, 1, 0, 2], [0, 0, 0, 0], [0, 0, 0, 0]]]
    scores = scored(true, [[[1, 0], [0, 0]]])
    assert (scores["miou"], scores["mbo"]) == (50, 50)
