"""Several processes, and several pieces of a batch, learn what one does."""

import signal
import socket

import pytest
import torch

from helpers import command, finished, start
from test_runs import both, checkpoint, flags, wait_for_a_save

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
EXACT = "--precision", "fp32", "--muon-lr", 0, "--lr", 1e-3, "--clip", 1e9


@both
def test_pieces_and_processes_give_the_gradient_of_one_batch(script, records, tmp_path):
    def words(name):
        return [*flags(script, records, tmp_path / name, 3), *EXACT]

    shared = start("tests/spy.py", tmp_path, *words("shared"), "--accumulate", 2, launcher=TORCHRUN)
    command(*words("one"))
    command(*words("pieces"), "--accumulate", 3)
    finished(shared)
    for name in "pieces", "shared":
        for ours, theirs in zip(checkpoint(tmp_path / name)["log"], checkpoint(tmp_path / "one")["log"], strict=True):
            assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
        ours, theirs = (
            torch.cat([w.flatten() for w in checkpoint(tmp_path / n)["model"].values()]) for n in (name, "one")
        )
        assert ((ours - theirs).abs() > 1e-5).float().mean() < 0.01  # Adam magnifies rounding where a gradient is zero

    first, second = (torch.load(tmp_path / f"process{rank}.pt", weights_only=True) for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    # Three steps are one pass over the 24 scenes, and each process has had half of them.
    assert [len(torch.cat(process["images"])) for process in (first, second)] == [12, 12]
    assert len(torch.cat(first["images"] + second["images"]).unique(dim=0)) == 24


def test_a_run_that_is_stopped_on_two_processes_resumes_on_one(records, tmp_path):
    def words(name):
        return [*flags("disa.py", records, tmp_path / name, 250), *EXACT, "--lr", 1e-4]

    process = start(*words("moved"), launcher=TORCHRUN)
    wait_for_a_save(process, tmp_path / "moved")
    process.send_signal(signal.SIGTERM)
    _, errors = process.communicate(timeout=60)
    assert f"saved at step {checkpoint(tmp_path / 'moved')['step']};" in errors
    command(*words("moved"))
    command(*words("one"))
    moved, one = ([row["loss"] for row in checkpoint(tmp_path / name)["log"]] for name in ("moved", "one"))
    assert moved == pytest.approx(one, rel=0.02)


def test_machines_that_do_not_share_the_run_folder_are_refused(records, tmp_path):
    command(*flags("disa.py", records, tmp_path / "0"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    for process in [start(*flags("disa.py", records, tmp_path / rank), env=env | {"RANK": rank}) for rank in "01"]:
        assert "on a shared disk" in process.communicate(timeout=120)[1]
