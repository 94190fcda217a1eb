"""Writers for the file formats, made from their descriptions, and ways to run the scripts."""

import contextlib
import gzip
import io
import os
import runpy
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from support.datasets import generators

ROOT = Path(__file__).resolve().parents[1]


def command(*words):
    """Run a script as its command line would, in this process. Returns what it printed."""
    out, script = io.StringIO(), words[0].replace("extras.", "extras/").removesuffix(".py") + ".py"
    with mock.patch.object(sys, "argv", [str(word) for word in words]), contextlib.redirect_stdout(out):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return out.getvalue()


def refusal(*words):
    """The message with which a command exits."""
    try:
        command(*words)
    except SystemExit as stop:
        assert isinstance(stop.code, str) and stop.code.startswith("error: ") and "\n" not in stop.code
        return stop.code
    raise AssertionError("the command succeeded")


def start(script, *words, launcher=(), env=(), **options):
    return subprocess.Popen(
        [sys.executable, *launcher, str(ROOT / script), *map(str, words)],
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)} | dict(env),
        **options,
    )


def finished(process):
    out, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return out


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, body):
    return bytes([number << 3 | 2]) + varint(len(body)) + body


def example(features):
    entries = b""
    for name, values in features.items():
        if values.dtype == np.uint8:
            feature = field(1, np.stack(np.broadcast_arrays(10, 1, values.ravel()), axis=1).astype(np.uint8).tobytes())
        else:
            feature = field(2, field(1, values.astype("<f4").tobytes()))
        entries += field(1, field(1, name.encode()) + field(2, feature))
    return field(1, entries)


def crc_of_byte(crc):
    for _ in range(8):
        crc = (crc >> 1) ^ 0x82F63B78 if crc & 1 else crc >> 1
    return crc


CRC = [crc_of_byte(byte) for byte in range(256)]


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = CRC[(crc ^ byte) & 255] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def record(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def write_tetrominoes(path, count, seed=0):
    scenes = generators.tetrominoes(np.random.default_rng(seed), count)
    scenes["image"] = scenes.pop("images").transpose(0, 2, 3, 1)
    scenes["mask"] = np.uint8(255) * (scenes.pop("masks")[:, None] == np.arange(4)[:, None, None])
    path.write_bytes(
        gzip.compress(b"".join(record(example({k: v[i] for k, v in scenes.items()})) for i in range(count)))
    )
    return path


def runs_of(flat):
    """Run lengths, starting with a run of zeros."""
    edges = np.flatnonzero(np.diff(np.r_[False, flat.astype(bool)]))
    return np.diff(np.r_[0, edges, len(flat)]).tolist()


def coco_string(runs):
    text = ""
    for index, run in enumerate(runs):
        value, more = run - runs[index - 2] if index > 2 else run, True
        while more:
            low, value = value & 31, value >> 5
            more = value != (-1 if low & 16 else 0)
            text += chr(48 + low + 32 * more)
    return text


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path
