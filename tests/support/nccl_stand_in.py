"""Lets vLLM's own NCCL transfer code run without a GPU: the group's store carries its broadcasts.

Like NCCL, a broadcast does not notice that a peer has failed, and waits until it is aborted.
Everything else of the packing and the receiver is vLLM's. CUDA's streams become no-ops.
"""

import contextlib
import os
import signal
import threading
import time
from typing import ClassVar

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators import pynccl
from vllm.distributed.weight_transfer import packed_tensor

from foveate.workers.transfer.vllm_worker import Extension

ENGINE_ARGS = {"worker_extension_cls": f"{__name__}.StandInExtension"}


class Communicator:
    broadcasts = 0
    made: ClassVar[list] = []  # in this process
    device = torch.device("cpu")

    def __init__(self, group, device):
        self._store, self._ranks, self._count = group.store, group.world_size, 0
        self.rank, self.disabled = group.rank, False
        self.made_on = threading.current_thread()
        Communicator.made.append(self)

    def broadcast(self, tensor, src, stream=None):
        assert not self.disabled, "NCCL has freed this communicator"
        Communicator.broadcasts += 1
        self._count += 1
        data, arrivals = f"data {self._count}", f"arrivals {self._count}"
        with contextlib.suppress(dist.DistError):  # from a store that is gone
            if self.rank == src:
                self._store.set(data, tensor.numpy().tobytes())
            self._store.add(arrivals, 1)
            while not self.disabled and self._store.add(arrivals, 0) < self._ranks:
                time.sleep(0.005)
            if self.rank != src and not self.disabled:
                tensor.copy_(torch.frombuffer(bytearray(self._store.get(data)), dtype=torch.uint8))
            return
        while not self.disabled:
            time.sleep(0.1)

    def destroy(self):
        self.disabled = True


class _Idle:
    """A CUDA stream or event."""

    def __getattr__(self, method):
        return lambda *_: None


def install(patch=setattr):
    patch(pynccl, "PyNcclCommunicator", Communicator)
    patch(packed_tensor, "_get_streams", lambda device, count: (_Idle(),) * count)
    patch(packed_tensor, "torch", _Torch())
    patch(torch.Tensor, "record_stream", lambda tensor, stream: None)
    patch(torch.accelerator, "current_device_index", lambda: 0)
    patch(torch.accelerator, "synchronize", lambda: None)


class _Torch:
    """torch as vLLM's packing sees it."""

    Event = _Idle

    def __init__(self):
        self.cuda = self.accelerator = self

    def __getattr__(self, name):
        return getattr(torch, name)

    def stream(self, stream):
        return contextlib.nullcontext()

    def current_stream(self, device=None):
        return _Idle()

    def current_device_index(self):
        return 0


class StandInExtension(Extension):
    def watch_weights(self):
        install()
        Extension.watch_weights(self)

    def fail_in_updates(self, rank, dies):
        """From now on, this tensor-parallel rank fails, or is killed, at its second chunk."""
        if self.rank != rank:
            return
        model, calls = self.get_model(), iter(range(1))
        load_weights = model.load_weights

        def load_or_fail(weights):
            if next(calls, None) is None:
                if dies:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise MemoryError("the engine's own trouble")
            return load_weights(weights)

        model.load_weights = load_or_fail
