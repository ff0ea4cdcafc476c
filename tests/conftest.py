import functools
import os
import re

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings

from tests import tiny
from tests.support.ranks import Ranks
from tests.support.stock import Stock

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


# Slow cases of a matrix whose other cases run the same components. They count as `wide`.
REPEATS = re.compile(
    "|".join(
        [
            r"test_an_installed_copy.*\[git",
            r"test_two_learners_and_two_engines.*\[vllm",
            r"test_a_resume_on_two_ranks.*zero_stage=3",
            r"test_every_backend\[zero3-small passes-(stored|recomputed-lora)",
            r"test_whatever_the_second_rank.*(moe|3_5).*zero_stage=3",
            r"test_kl_starts_at_zero.*zero3",
            r"test_an_overflow.*float16-10.*zero3",
            r"test_on_real_weights\[SmolLM2",
            r"test_bundles\[[12]\]",
        ]
    )
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if REPEATS.match(item.name):
            item.add_marker(pytest.mark.wide)


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="where the tests marked `gpu` run; `cpu` rehearses them, without what needs CUDA",
    )


def pytest_runtest_setup(item):
    wants_cuda = item.get_closest_marker("gpu") and item.config.getoption("device") == "cuda"
    if wants_cuda and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def device(request):
    """Where a test marked `gpu` runs: "cuda", or "cpu" in a rehearsal."""
    return request.config.getoption("device")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny checkpoint, by family."""

    @functools.cache
    def build(name, tied=False):
        return str(tiny.build(name, tmp_path_factory.mktemp(name), tied=tied))

    return build


@pytest.fixture(scope="session")
def one_rank():
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def two_ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def saved_adapter(checkpoint, tmp_path_factory):
    """A LoRA adapter that stock PEFT made, on every linear layer, with no matrix at zero."""

    @functools.cache
    def build(name):
        import peft

        torch.manual_seed(0)
        settings = peft.LoraConfig(
            r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False
        )
        folder = tmp_path_factory.mktemp("adapter")
        peft.get_peft_model(Stock(checkpoint(name)).load().model, settings).save_pretrained(folder)
        return str(folder)

    return build
