"""The tests that need a GPU, most important first. `--device cpu` rehearses them on a CPU."""

import gc
import os

import pytest
import torch

from tests.support.ranks import Ranks


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="module", autouse=True)
def free_memory():
    """Leaves the GPU to the next file's processes."""
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def two_gpus(device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs: NCCL allows one rank on each")


@pytest.fixture
def show_gpus(monkeypatch):
    """Limits the processes that start from now on to these GPUs, by index."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))

    def show(*indices):
        if torch.cuda.is_available():
            torch.cuda.init()
            torch.cuda.device_count()  # cached from now on, so this process keeps all of them
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(ids[index] for index in indices))

    return show


@pytest.fixture(scope="module", params=["one GPU", "two GPUs"])
def sharing_ranks(request, device):
    """Two ranks that share their passes, and the settings that they need.

    NCCL allows one rank on a GPU, and gloo takes CUDA tensors through the host. FSDP2 would choose
    NCCL for a copy that spans all ranks, so on one GPU each rank holds its own.
    """
    apart = request.param == "two GPUs"
    if apart and device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs: NCCL allows one rank on each")
    ranks = Ranks(2, device if apart else "cpu")
    yield ranks, ["learner.context_parallel=2", *["learner.shard_size=1"] * (not apart)]
    ranks.close()
