import os
import socket
from pathlib import Path

import pytest
import torch

from helpers import write_tetrominoes
from support.files import cache_folder

REAL_CACHE = cache_folder()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never touch the user's cache, and find no server but their own."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"
    with socket.socket() as deaf:  # bound but not listening: every download through it is refused
        deaf.bind(("127.0.0.1", 0))
        os.environ["https_proxy"] = os.environ["HTTPS_PROXY"] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        yield


@pytest.fixture(autouse=True)
def gradual_underflow():
    """A command turns it off for its whole process, and Hypothesis draws no floats without it."""
    torch.set_flush_denormal(False)


@pytest.fixture(scope="session")
def samples():
    folder = Path(__file__).resolve().parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the real sample files are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def vae_file():
    file = REAL_CACHE / "downloads" / "sd-vae-ft-ema" / "diffusion_pytorch_model.safetensors"
    if not file.is_file():
        pytest.skip("the VAE has not been downloaded")
    return file


@pytest.fixture(scope="session")
def dino_folder():
    found = list(REAL_CACHE.parent.glob("huggingface/hub/models--facebook--dinov2-small/snapshots/*/*.safetensors"))
    if not found:
        pytest.skip("DINOv2 has not been downloaded")
    return found[0].parent


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    """24 generated scenes in the official Tetrominoes format."""
    return write_tetrominoes(tmp_path_factory.mktemp("a folder") / "tetrominoes.tfrecords", 24)
