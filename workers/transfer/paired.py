"""Weights from a learner rank to the engine rank on the same device, through shared memory.

NCCL allows one rank per GPU, so the two map one buffer: by CUDA IPC, or through a file on CPUs.
"""

import os
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from foveate.errors import InfrastructureError
from foveate.workers.transfer.collective import Manifest, Named

_DEVICE_ARGUMENT = 6  # of `rebuild_cuda_tensor`; each process numbers its GPUs in its own way


class PairedSender:
    def __init__(self, device: str, timeout_s: float) -> None:
        self._device, self._timeout_s = device, timeout_s
        self._listener = Listener(family="AF_UNIX")  # in a folder that only this user can open
        self._connection: Connection | None = None
        self.address = str(self._listener.address)

    def send(self, manifest: Manifest, tensors: Iterator[Named]) -> None:
        self._connection = connection = self._connection or self._listener.accept()
        size = max(map(manifest.size_of, manifest.buckets()))
        if self._device == "cuda":
            buffer = torch.empty(size, dtype=torch.uint8, device="cuda")
            connection.send(reduce_tensor(buffer)[1])
            _receive(connection, self._timeout_s)
        else:
            folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
            with tempfile.NamedTemporaryFile(prefix="foveate-weights-", dir=folder) as file:
                buffer = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
                connection.send(file.name)
                _receive(connection, self._timeout_s)
        for bucket in manifest.buckets():
            for _, view in manifest.views(bucket, buffer):
                view.copy_(next(tensors)[1])
            _settle(buffer)
            connection.send("full")
            _receive(connection, self._timeout_s)
        _receive(connection, self._timeout_s)  # the engine has let go of the buffer


class PairedReceiver:
    def __init__(self, address: str, timeout_s: float) -> None:
        self._connection, self._timeout_s = Client(address, "AF_UNIX"), timeout_s

    def receive(self, manifest: Manifest, into: object = None) -> Iterator[list[Named]]:
        """As a `Channel`, but every tensor arrives in the buffer."""
        handle = _receive(self._connection, self._timeout_s)
        if isinstance(handle, str):
            size = os.path.getsize(handle)
            buffer = torch.from_file(handle, shared=True, size=size, dtype=torch.uint8)
        else:
            arguments = list(handle)
            arguments[_DEVICE_ARGUMENT] = torch.cuda.current_device()
            buffer = rebuild_cuda_tensor(*arguments)
        self._connection.send("mapped")
        for bucket in manifest.buckets():
            _receive(self._connection, self._timeout_s)
            own = buffer[: manifest.size_of(bucket)].clone()  # vLLM keeps views until later
            _settle(own)
            self._connection.send("taken")
            yield manifest.views(bucket, own)
        del buffer
        self._connection.send("done")


def _settle(tensor: Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.current_stream().synchronize()


def _receive(connection: Connection, timeout_s: float) -> Any:
    try:
        if connection.poll(timeout_s):
            return connection.recv()
    except (EOFError, OSError):
        raise InfrastructureError("The other end of the weight update is gone.") from None
    raise InfrastructureError(f"The weight update stood still for {timeout_s:g} s.")
