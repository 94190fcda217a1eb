"""What a student meets: the demos, and the papers' equation numbers."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

import metrics
from helpers import ROOT, command
from support.datasets import generators
from support.interface import figures


@pytest.mark.parametrize("files", ["slot_attention.py isa.py disa.py", "diffusion_decoder.py l2c.py"])
def test_each_papers_nine_equations_can_be_found_by_number(files):
    comments = "".join(re.findall(r"#.*", "".join((ROOT / name).read_text() for name in files.split())))
    assert set(re.findall(r"(?<!L2C's )Eq\. (\d)", comments)) == set("123456789")


def tiles(path, side):
    """A sheet's tiles (rows, columns, side, side, 3), counted from its lower right corner."""
    page = np.asarray(Image.open(path)) / 255
    rows, columns = len(page) // (side + 4), min(8, page.shape[1] // (side + 4))
    page = page[-rows * (side + 4) :, -columns * (side + 4) :]
    return page.reshape(rows, side + 4, columns, side + 4, 3).swapaxes(1, 2)[:, :, :side, :side]


def test_in_the_slot_attention_demo_slots_settle_on_the_pieces(tmp_path):
    command("slot_attention.py", "--steps", 400, "--out", tmp_path / "demo.png")
    rounds = torch.tensor(tiles(tmp_path / "demo.png", 105)[:, 1:, ::3, ::3])
    winners = (rounds[..., None, :] - figures.PALETTE[1:4]).norm(dim=-1).argmin(dim=-1)
    true = generators.tetrominoes(np.random.default_rng(0), 5000)["masks"][:4]
    first, fourth = (metrics.ari(true, winners[:, index], foreground=True).mean() for index in (0, 3))
    assert first < fourth and fourth > 0.6


def test_in_the_isa_demo_only_sas_slot_changes_with_the_position(tmp_path):
    sa, isa = map(int, re.findall(r"(\d+)%", command("isa.py", "--steps", 300, "--out", tmp_path / "demo.png")))
    assert sa > 2 * isa


def test_the_diffusion_demo_removes_noise(tmp_path):
    command("diffusion_decoder.py", "--steps", 40, "--out", tmp_path / "demo.png")
    noisy, repaired = tiles(tmp_path / "demo.png", 96)
    assert np.square(repaired[4] - noisy[0]).mean() < 0.5 * np.square(noisy[4] - noisy[0]).mean()
