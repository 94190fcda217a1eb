"""Where a run computes: device, precision, compilation, and how a batch is shared out.

Nothing here changes what is learned. Every process draws the same whole batch and the same noise,
and works on its own pieces of it, so the gradient is the same however the batch is cut.
"""

import atexit
import ctypes
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

from support import UserError, note
from support.training.settings import MachineSettings

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Activations that a CPU holds at once. A constant, because another cut would round differently.
CPU_BYTES = 2 << 30


def choose_device(name: str = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, there in present.items() if there)
    if not present[name]:
        raise UserError(f"--device {name} was asked for, but PyTorch finds no such device here")
    if name == "cpu" and platform.libc_ver()[0] == "glibc":
        # glibc hands every large freed block back to the kernel, and the next step pays a page
        # fault for each 4 kB of it. Turning off M_MMAP_MAX and M_TRIM_THRESHOLD keeps the memory.
        ctypes.CDLL(None).mallopt(-4, 0)
        ctypes.CDLL(None).mallopt(-1, -1)
    if name == "cuda":  # by default, float32 convolutions would keep only three digits there
        torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if name == "cuda" else torch.device(name)


def choose_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16" if device.type == "cpu" and native else "fp32"


def placed[M: nn.Module](model: M, device: torch.device) -> M:
    """Convolutions follow their weights' layout, and channels last is the faster. MPS has faults with it."""
    layout = torch.contiguous_format if device.type == "mps" else torch.channels_last
    return model.to(device, memory_format=layout)  # type: ignore[call-overload]


def total(out: Tensor | tuple[Tensor | float, ...]) -> Tensor:
    """One number through which a backward pass reaches all that a model computed."""
    parts = out if isinstance(out, tuple) else [out]
    return torch.stack([part.float().mean() for part in parts if isinstance(part, Tensor)]).sum()


def can_compile(device: torch.device) -> bool:
    """It takes Triton, a card that Triton knows, and a C compiler. Trying is the one test of all three."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        note(f"torch.compile does not work here, so the run goes without it ({str(error).strip().splitlines()[0]})")
        return False
    return True


class Machine:
    def __init__(self, settings: MachineSettings) -> None:
        self.device = choose_device(settings.device)
        self.cuda = self.device.type == "cuda"
        if self.cuda:
            torch.cuda.set_device(self.device)
            # Only the main thread hears Ctrl-C, so it must be the one that compiles the backward pass.
            torch.autograd.set_multithreading_enabled(False)
        self.precision = choose_precision(self.device) if settings.precision == "auto" else settings.precision
        self.compile = settings.compile == "on" or (settings.compile == "auto" and self.cuda)
        self.may_fall_back = settings.compile == "auto"
        self.dtype, self.accumulate = PRECISIONS[self.precision], settings.accumulate
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if self.world > 1 and not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if self.cuda else "gloo", timeout=timedelta(hours=6))
            atexit.register(dist.destroy_process_group)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)

    def free_bytes(self) -> int:
        if self.cuda:
            torch.cuda.empty_cache()  # what PyTorch holds for later is free too
            return torch.cuda.mem_get_info(self.device)[0]
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()

    def place[M: nn.Module](self, model: M) -> M:
        return placed(model, self.device)

    def prepare(self, model: nn.Module, batch: Sequence[Tensor], some_idle: bool = False) -> nn.Module:
        """The module to call in a step. Also decides how to cut batches like this one, of images or pairs.

        The model is tried on the first unit of `batch`, to measure what it keeps for the backward pass.
        `some_idle` says that a step may leave some weights without a gradient.
        """
        if (units := len(batch[0])) < self.world:
            raise UserError(f"--batch-size is too small to share among {self.world} processes")
        learned = [p for p in model.parameters() if p.requires_grad]
        for parameter in learned:  # outside CUDA graphs' memory, which each replay overwrites
            parameter.grad = torch.zeros_like(parameter)
        share = -(-units // self.world)
        count = self.accumulate or self.count_pieces(share, model, batch)
        torch.backends.cudnn.benchmark = True  # from here on, the shapes stay the same
        while self.cuda and not self.accumulate and count < share and not self.fits(model, batch, -(-share // count)):
            count = next(finer for finer in range(count + 1, share + 1) if share % finer == 0)
        count = min(int(self.largest(count)), units // self.world)
        edges = [units * (self.rank * count + i) // (self.world * count) for i in range(count + 1)]
        self.units, self.cuts = units, [slice(a, b) for a, b in pairwise(edges)]

        if count > 1 and self.rank == 0:
            note(f"each batch is done in {count} pieces (--accumulate)")

        self.wrapped: Any = model
        self.compile = self.compile and (not self.may_fall_back or can_compile(self.device))
        if self.compile:
            self.wrapped = torch.compile(model, dynamic=False, mode="reduce-overhead" if self.cuda else None)
            if self.rank == 0:
                note("the first step compiles the model, which takes minutes the first time (--compile off skips it)")
        if self.world > 1:
            self.wrapped = DDP(self.wrapped, find_unused_parameters=some_idle)
        return self.wrapped

    def kept_bytes(self, model: nn.Module, batch: Sequence[Tensor]) -> int:
        """What the first unit of the batch keeps for the backward pass."""
        kept: dict[int, Tensor] = {}
        # Weights are kept too, but do not grow with the batch.
        shapes = {shape for p in model.parameters() for shape in (p.shape, p.shape[::-1])}

        def count(tensor: Tensor) -> Tensor:
            if tensor.shape not in shapes:
                kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor), self.autocast():
            model(*(part[:1] for part in batch))
        size = sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
        kept.clear()  # the graph and the hook hold each other, so nothing else would free it now
        return size

    def bytes_to_come(self, model: nn.Module) -> int:
        """For each weight: Adam's two moments, a half-precision copy, one piece's gradient, and DDP's copy of it."""
        per_weight = 8 + 2 + 4 + 4 * (self.world > 1)
        return sum(p.numel() * (per_weight if p.requires_grad else 2) for p in model.parameters())

    def fits(self, model: nn.Module, batch: Sequence[Tensor], units: int) -> bool:
        """Try the estimate: a real forward and backward pass, beside a block that stands for all that is to come."""
        try:
            _ballast = torch.empty(self.bytes_to_come(model), dtype=torch.uint8, device=self.device)
            with self.autocast():
                out = model(*(part[:units] for part in batch))
            total(out).backward()
            return True
        except torch.OutOfMemoryError:
            return False
        finally:
            model.zero_grad(set_to_none=False)

    def count_pieces(self, share: int, model: nn.Module, batch: Sequence[Tensor]) -> int:
        if share == 1:
            return 1
        each, room = self.kept_bytes(model, batch), CPU_BYTES
        if self.device.type != "cpu":
            room = (self.free_bytes() - self.bytes_to_come(model)) // 2  # the backward pass needs room too
        return next((n for n in range(1, share) if share % n == 0 and each * share // n <= room), share)

    def pieces(self, batch: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], float]]:
        """This process's pieces of a batch, each with the share that its mean loss must get."""
        for cut in self.cuts:
            torch.compiler.cudagraph_mark_step_begin()
            # Processes average their gradients once, during the last piece's backward pass.
            with self.wrapped.no_sync() if self.world > 1 and cut is not self.cuts[-1] else nullcontext():
                yield [part[cut] for part in batch], (cut.stop - cut.start) * self.world / self.units

    def mean(self, value: Tensor) -> Tensor:
        """The mean over all processes."""
        if self.world > 1:
            value = value / self.world
            dist.all_reduce(value)
        return value

    def largest(self, number: float) -> float:
        """The largest of all processes' numbers. It travels between the hosts: no GPU waits for it."""
        if self.world == 1:
            return number
        value = torch.tensor(float(number))
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return value.item()

    def wait_for_all(self) -> None:
        self.largest(0)
