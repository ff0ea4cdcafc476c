"""Settings and fixtures for all tests. Torch is imported only where it is used, as it is slow."""

import functools
import logging
import os
import re
import sys
from collections import Counter
from importlib.util import find_spec

import pytest
from hypothesis import settings

from tests.support import needs, tiny_cache

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Nothing that a test starts may reach past loopback, but for the model hub.
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
os.environ.pop("RAY_ADDRESS", None)
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (else a test beside them starves actors)

# vLLM 0.32 leaves pending tasks at shutdown. asyncio logs them whenever they are collected, which
# would be in a later test's `caplog`.
logging.getLogger("asyncio").addFilter(
    lambda record: not re.match(r"Task was destroyed.*/vllm/", record.getMessage(), re.DOTALL)
)

# Roughly what each mark adds to a test's time. It decides only the order of the files.
SECONDS = {"chaos": 100, "network": 100, "ray": 50, "vllm": 30, "ranks": 4, "browser": 2}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="where the tests marked `gpu` run; `cpu` rehearses them, without what needs CUDA",
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, run the longest files first, so that the workers finish at about one time."""
    if not hasattr(config, "workerinput"):
        return
    seconds = Counter()
    for item in items:
        marks = {mark.name: mark for mark in item.iter_markers()}
        estimate = 0.5 + sum(SECONDS.get(name, 0) for name in marks)
        if "timeout" in marks:
            estimate = max(estimate, marks["timeout"].args[0] / 5)
        seconds[item.path] += 0 if "gpu" in marks else estimate
    items.sort(key=lambda item: (-seconds[item.path], item.path))


def pytest_runtest_setup(item):
    needs.running = item
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("needs vllm")
    if item.get_closest_marker("gpu") and item.config.getoption("device") == "cuda":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def compiling_allowed():
    """Let each file's tests compile. A vLLM engine on a CPU turns that off for its process."""
    os.environ.pop("TORCHDYNAMO_DISABLE", None)


@pytest.fixture(scope="session")
def device(request):
    """Where a test marked `gpu` runs: "cuda", or "cpu" in a rehearsal."""
    return request.config.getoption("device")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function that returns the folder of a family's tiny checkpoint."""

    @functools.cache
    def folder(name, tied=False):
        return str(tiny_cache.copy_to(tmp_path_factory.mktemp(name), name, tied))

    return folder


@pytest.fixture(scope="session")
def one_rank():
    """Make this process the only rank of a process group."""
    import torch
    import torch.distributed as dist

    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def in_process(one_rank, monkeypatch):
    """A `Cluster` on which `foveate.train` runs its actors as threads of this process."""
    from tests.support.in_process import Cluster, join_the_only_rank

    monkeypatch.setattr("foveate.workers.transfer.rendezvous.join_learners", join_the_only_rank)
    cluster = Cluster(monkeypatch)
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def two_ranks():
    """Two learner ranks in processes of their own, which start on the first call."""
    from tests.support.ranks import Ranks

    ranks = Ranks(2)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def saved_adapter(checkpoint, tmp_path_factory):
    """A function that returns the folder of a family's LoRA adapter.

    PEFT itself makes it, on every linear layer and with no matrix at zero.
    """

    @functools.cache
    def build(name):
        import peft
        import torch

        from tests.support.stock import Stock

        torch.manual_seed(0)
        settings = peft.LoraConfig(
            r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False
        )
        folder = tmp_path_factory.mktemp("adapter")
        peft.get_peft_model(Stock(checkpoint(name)).load().model, settings).save_pretrained(folder)
        return str(folder)

    return build


@pytest.fixture
def own_code_cache(tmp_path, monkeypatch):
    """Give Transformers an empty cache for models' own code, and forget what it imported there."""
    cache = tmp_path / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(cache))
    monkeypatch.syspath_prepend(cache)
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
