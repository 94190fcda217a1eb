"""What a run does about its device: compiling, cutting batches, and being told twice to stop."""

import signal
import time

import pytest
import torch
from torch import nn

import disa
from helpers import finished, start
from support.training import Machine, Run, machine


def settings(**given):
    return disa.configure(dict(dataset="tetrominoes", preset="quick", device="cpu", precision="fp32") | given)


def test_every_thread_of_a_command_rounds_subnormal_numbers_to_zero(tmp_path):
    (tmp_path / "script.py").write_text(
        "import disa, torch\n"
        "disa.main()\n"
        "for factor in 1e-7, 1e-10:\n"
        "    print((torch.full([10**6], 1e-30) * factor).view(torch.int32).count_nonzero().item())"
    )
    words = "edit", "pretrained/disa-tetrominoes", "--scenes", 0
    out = finished(start(tmp_path / "script.py", *words, env={"OMP_NUM_THREADS": "2"}, cwd=tmp_path))
    assert out.split()[-2:] == ["1000000", "0"]


def test_without_a_compiler_auto_runs_eagerly_and_says_so(monkeypatch, capsys):
    def broken(*_, **__):
        raise RuntimeError("Cannot find a working triton installation.\nMore lines")

    monkeypatch.setattr(torch, "compile", broken)
    auto, model = Machine(settings()), nn.Linear(3, 3)
    auto.compile = True  # as on CUDA
    assert auto.prepare(model, [torch.ones(4, 3)]) is model and not auto.compile
    assert "goes without it (Cannot find a working triton installation.)" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="triton"):
        Machine(settings(compile="on")).prepare(model, [torch.ones(4, 3)])


def test_a_hopeful_estimate_is_cut_finer_until_a_piece_fits():
    class Hungry(nn.Linear):
        def forward(self, x):
            if len(x) > 5:
                raise torch.OutOfMemoryError
            return super().forward(x)

    card, model = Machine(settings()), Hungry(3, 3)
    card.cuda = True
    card.prepare(model, [torch.ones(24, 3)])
    assert [cut.stop - cut.start for cut in card.cuts] == [4] * 6
    assert not model.weight.grad.any()  # the trial leaves nothing in the first step's gradient


def test_only_mps_keeps_the_plain_layout():
    class Layout:
        def to(self, _, memory_format):
            return memory_format

    layouts = [machine.placed(Layout(), torch.device(name)) for name in ("mps", "cuda")]
    assert layouts == [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("compiling", [False, True])
def test_a_second_signal_or_one_while_compiling_exits_at_once(tmp_path, monkeypatch, compiling):
    config = settings(out=str(tmp_path), compile="on" if compiling else "off")
    steps, now = Run(config, Machine(config)).steps(), time.monotonic()
    assert next(steps) == 1
    if not compiling:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)  # a launcher's echo of the first
        monkeypatch.setattr(time, "monotonic", lambda: now + 60)
    with pytest.raises(SystemExit, match="130"):
        signal.raise_signal(signal.SIGINT)
    steps.close()
