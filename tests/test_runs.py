"""Both scripts through their command lines: nothing is lost, and the machine changes nothing."""

import csv
import errno
import json
import os
import re
import shutil
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image

from helpers import ROOT, command, finished, refusal, save, start, write_tetrominoes
from support import UserError
from support.datasets import cache
from support.training import checkpoints, runs

TINY = {
    "disa.py": "--size 16 --channels 16 --dim 16 --decoder-channels 16 --pixels 32 --iterations 2",
    "l2c.py": "--size 16 --dim 16 --width 16 --denoiser-width 16 --waves 8 --backbone-width 16 --features 16",
}
both = pytest.mark.parametrize("script", TINY)


def flags(script, records, out, steps=3):
    return [
        script,
        "--dataset",
        "tetrominoes",
        "--data",
        records,
        "--split",
        "all",
        "--device",
        "cpu",
        "--batch-size",
        8,
        *TINY[script].split(),
        "--steps",
        steps,
        "--out",
        out,
    ]


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def log(folder):
    with (folder / "log.csv").open() as file:
        return [{name: value for name, value in row.items() if name != "seconds"} for row in csv.DictReader(file)]


def wait_for_a_save(process, folder):
    def stamp():
        return (folder / "checkpoint.pt").exists() and (folder / "checkpoint.pt").stat().st_mtime_ns

    before, deadline = stamp(), time.monotonic() + 120
    while stamp() == before:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def trained(records, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for script in TINY:
        command(*flags(script, records, folder / script))
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "disa.py", tmp_path / "a run")


@both
def test_a_run_that_is_stopped_and_killed_ends_bit_equal(script, records, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    unbroken = start(*flags(script, records, whole, 250))
    for number in signal.SIGKILL, signal.SIGTERM, signal.SIGINT:
        process = start(*flags(script, records, broken, 250))
        wait_for_a_save(process, broken)
        process.send_signal(number)
        _, errors = process.communicate(timeout=60)
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and f"saved at step {checkpoint(broken)['step']};" in errors
    assert checkpoint(broken)["step"] < 250
    finished(start(*flags(script, records, broken, 250)))
    finished(unbroken)
    torch.testing.assert_close(checkpoint(broken)["model"], checkpoint(whole)["model"], rtol=0, atol=0)
    assert log(broken) == log(whole) and (broken / "results.json").read_text() == (whole / "results.json").read_text()
    assert float(log(whole)[-1]["loss"]) < 0.7 * float(log(whole)[0]["loss"])


@both
def test_a_folder_is_enough_to_evaluate(script, trained, tmp_path):
    folder = shutil.copytree(trained / script, tmp_path / "moved")
    results = json.loads((folder / "results.json").read_text())
    again = json.loads(finished(start(script, "eval", "moved", "--json", "--device", "cpu", cwd=tmp_path)))
    assert again == {name: pytest.approx(v, rel=1e-3) if isinstance(v, float) else v for name, v in results.items()}
    assert [results[name] for name in ("dataset", "source", "split", "images", "step")] == [
        "tetrominoes",
        "official",
        "all",
        24,
        3,
    ]
    assert {"parameters", "fg_ari", "ari", "miou", "mbo", "mse"} < results.keys()
    assert all(0 < float(row["gradient_norm"]) < 1e3 for row in log(folder))
    assert all(Image.open(folder / name).width > 500 for name in ("latest.png", "curves.png"))


def test_eval_keeps_other_results(run):
    before = (run / "results.json").read_text()
    assert "not held out" in command("disa.py", "eval", run)
    assert "tetrominoes (generated), val split, 1,000 images" in command(
        "disa.py", "eval", run, "--source", "generated", "--split", "val"
    )
    assert (run / "results.json").read_text() == before
    assert sorted(json.loads(path.read_text())["images"] for path in (run / "evaluations").iterdir()) == [24, 1000]


def test_only_sampled_slots_can_change_in_number(trained):
    assert json.loads(command("l2c.py", "eval", trained / "l2c.py", "--slots", 1, "--json"))["fg_ari"] == 0
    assert "learns each of its 4 slots" in refusal("disa.py", "eval", trained / "disa.py", "--slots", 6)


def test_lsd_has_no_mse(records, tmp_path):
    command(*flags("l2c.py", records, tmp_path), "--model", "lsd")
    assert "mse" not in json.loads((tmp_path / "results.json").read_text()) and "recon" not in log(tmp_path)[0]


def test_default_folder_and_first_lines(records, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command(*flags("disa.py", records, "")[:-2], "--model", "sa", "--seed", 7, "--slots", 2, "--precision", "fp16")
    assert checkpoint(tmp_path / "runs/sa-tetrominoes-quick-seed7")["scaler"]["scale"] > 1
    errors = capsys.readouterr().err
    assert errors.startswith(
        "device cpu, precision fp16, preset quick, model sa\ndata tetrominoes (official), run folder runs"
    )
    assert "--slots 2 is too few" in errors


def test_another_recipe_is_refused_and_another_machine_is_not(run, records, tmp_path):
    before = (run / "checkpoint.pt").read_bytes()
    assert "--lr 0.0015, not --lr 0.5" in refusal(*flags("disa.py", records, run), "--lr", 0.5)
    moved = shutil.copy(records, tmp_path / "moved.tfrecords")
    assert "at step 3" in command(*flags("disa.py", moved, run), "--precision", "fp32", "--accumulate", 2)
    assert "other images" in refusal(*flags("disa.py", write_tetrominoes(moved, 24, seed=1), run))
    assert (run / "checkpoint.pt").read_bytes() == before


def test_init_starts_from_another_run(run, records, tmp_path):
    command(*flags("disa.py", records, tmp_path / "next", 1), "--init", run, "--seed", 5, "--lr", 1e-9, "--muon-lr", 0)
    torch.testing.assert_close(checkpoint(tmp_path / "next")["model"], checkpoint(run)["model"])
    assert "another architecture" in refusal(*flags("disa.py", records, tmp_path / "wide"), "--init", run, "--dim", 24)


@both
def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(script, records, tmp_path, monkeypatch):
    def poison(self, picture):
        save(self, picture)
        next(self.model.encoder.parameters() if script == "l2c.py" else self.model.parameters()).data.fill_(
            float("nan")
        )

    save = runs.Run.save
    monkeypatch.setattr(runs.Run, "save", poison)
    monkeypatch.setattr(runs.Run, "time_to_save", runs.Run.time_to_validate)  # a slow machine would save sooner
    assert "no longer finite by step 51; the checkpoint of step 50 is kept" in refusal(
        *flags(script, records, tmp_path, 100)
    )
    assert checkpoint(tmp_path)["step"] == 50 and all(
        w.isfinite().all() for w in checkpoint(tmp_path)["model"].values()
    )


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trap",)


@pytest.mark.parametrize("damage", ["cut", "flip", "code", "newer"])
def test_a_bad_checkpoint_is_named_and_left_alone(run, records, damage, monkeypatch):
    monkeypatch.chdir(run)
    file, content = run / "checkpoint.pt", bytearray((run / "checkpoint.pt").read_bytes())
    if damage in ("code", "newer"):
        torch.save(checkpoint(run) | {"format": Trap() if damage == "code" else 99}, file)
    else:
        middle = content.index(checkpoint(run)["model"]["texture_head.1.weight"].numpy().tobytes())
        content[middle] ^= 1
        file.write_bytes(content[:middle] if damage == "cut" else content)
    before = file.read_bytes()
    assert str(file) in refusal("disa.py", "eval", run) and str(file) in refusal(*flags("disa.py", records, run))
    assert file.read_bytes() == before and not (run / "trap").exists()


def test_a_full_disk_keeps_the_old_checkpoint(run):
    resource = pytest.importorskip("resource")
    before, limits = (run / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 23, limits[1]))
    try:
        with pytest.raises(OSError, match="checkpoint.pt"):
            checkpoints.write_checkpoint(run / "checkpoint.pt", {"model": torch.zeros(1 << 22)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (run / "checkpoint.pt").read_bytes() == before and not list(run.glob(".*.tmp"))


@pytest.mark.parametrize("how", ["hang up", "closed pipe"])
def test_a_run_that_loses_its_terminal_saves(records, tmp_path, how):
    heed = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    process = start(*flags("disa.py", records, tmp_path, 100_000), preexec_fn=heed)
    read, sign = (process.stderr.buffer.read1, b"step/s") if how == "hang up" else (process.stderr.readline, "masks")
    while sign not in read():
        assert process.poll() is None
    process.send_signal(signal.SIGHUP) if how == "hang up" else process.stderr.close()
    assert process.wait(timeout=200) == 128 + (signal.SIGHUP if how == "hang up" else signal.SIGPIPE)
    assert checkpoint(tmp_path)["step"] > 0 and checkpoint(tmp_path)["optimisers"]


@both
def test_the_best_weights_are_those_of_least_loss_without_masks_and_never_collapsed(script, tmp_path, monkeypatch):
    def scripted(run, scores):
        assert scores["fg_ari"] is None and scores[name := "loss" if script == "l2c.py" else "mse"] > 0
        validated(run, scores | {name: [0.5, 0.2, 0.1, 9.0][run.step - 1], "collapsed": run.step == 3})

    validated = runs.Run.validated
    monkeypatch.setattr(runs.Run, "validated", scripted)
    monkeypatch.setattr(runs.Run, "time_to_validate", lambda *_, **__: True)
    for n in range(4):
        save(np.full((16, 16, 3), 60 * n, np.uint8), tmp_path / f"images/{n}.png")
    command(*flags(script, tmp_path / "images", tmp_path / "run", 4), "--dataset", "folder")
    assert torch.load(tmp_path / "run/best.pt")["step"] == 2


def test_best_weights_alone_keep_their_folder(records, tmp_path):
    run = shutil.copytree(ROOT / "pretrained/disa-tetrominoes", tmp_path / "run")
    for name in "checkpoint.pt", "results.json":
        (run / name).unlink()
    before = (run / "best.pt").read_bytes()
    assert "holds a run with" in refusal(*flags("disa.py", records, run)) and (run / "best.pt").read_bytes() == before


def test_two_runs_cannot_share_a_folder(run, records):
    with FileLock(run / ".lock"):
        assert "another process is training" in refusal(*flags("disa.py", records, run))


def test_a_full_cache_is_named():
    def blocks():
        raise OSError(errno.ENOSPC, "No space left on device")
        yield

    with pytest.raises(UserError, match="converted.anything is full"):
        cache.cached("anything", None, blocks())


def flags_in_refusal(*words):
    """The settings of the saved run, where today's preset has others."""
    return " ".join(re.findall(r"(--[\w-]+ \S+), not", refusal(*words))).split()


def test_a_run_that_format_1s_first_release_left_unfinished_goes_on(records, tmp_path):
    def words(name):
        return *flags("disa.py", records, tmp_path / name, 6), "--precision", "fp32", "--texture-width", 16

    shutil.copytree(ROOT / "tests/format1/disa", tmp_path / "old")
    assert checkpoint(tmp_path / "old")["step"] == 3
    named = flags_in_refusal(*words("old"))
    command(*words("old"), *named)
    command(*words("new"), *named)
    old, new = ([row["loss"] for row in checkpoint(tmp_path / name)["log"]] for name in ("old", "new"))
    assert len(old) == 6 and old == pytest.approx(new, rel=1e-3)


def test_an_l2c_run_of_format_1_goes_on_with_the_flags_that_the_refusal_names(records, tmp_path):
    folder = shutil.copytree(ROOT / "tests/format1/l2c", tmp_path / "old")
    words = *flags("l2c.py", records, folder, 6), "--precision", "fp32"
    assert "at step 3" in command("l2c.py", "eval", folder, "--data", records, "--split", "all")
    command(*words, *flags_in_refusal(*words))
    unbroken = [4.08417, 4.01215, 3.94073, 3.92189, 3.9044, 3.78904]  # from the release that saved it
    assert [row["loss"] for row in checkpoint(folder)["log"]] == pytest.approx(unbroken, rel=1e-3)


@pytest.mark.parametrize(
    "words, cause",
    [
        ("disa.py", "--dataset is required"),
        ("disa.py --dataset tetris", "no dataset 'tetris'"),
        ("disa.py --dataset tetrominoes --stpes 3", "--stpes"),
        ("disa.py --dataset tetrominoes --steps 0", "--steps must be more"),
        ("disa.py --dataset tetrominoes --lr nan", "--lr"),
        ("disa.py --dataset tetrominoes --data nowhere", "nowhere does not exist"),
        ("disa.py --dataset tetrominoes --split tset", "no split 'tset'"),
        ("disa.py --dataset tetrominoes --size 100000", "--size must be from 1 to 1024"),
        ("l2c.py segment pretrained/l2c-textured a.png --slots 300", "--slots must be from 1 to 255"),
        ("disa.py eval nowhere", "not a run folder"),
        ("l2c.py --dataset textured --batch-size 3", "even"),
        ("l2c.py --dataset textured --model lsd --prior 1", "no surrogate"),
        ("l2c.py --dataset clevrtex --source generated", "no generated source"),
        ("l2c.py --dataset ptr", "evelinehong/PTR"),
        ("l2c.py --dataset clevrtex", "--data PATH; --dataset textured needs no download"),
    ],
)
def test_mistakes_get_one_sentence(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(*words.split())


def test_a_run_of_the_other_script_is_named(trained):
    assert "'l2c'" in refusal("disa.py", "eval", trained / "l2c.py")


@both
def test_the_benchmark_can_count_a_steps_work(script, records, tmp_path):
    def flops(batch):
        words = *flags(script, records, tmp_path / str(batch))[1:], "--batch-size", batch
        return json.loads(finished(start("tests/stopwatch.py", 2, script.removesuffix(".py"), *words)))["flops"]

    assert flops(8) == 2 * flops(4) > 0
