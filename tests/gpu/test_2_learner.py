"""The learner and the embedded engine."""

import gc
import time
from functools import partial

import numpy as np
import pytest
import torch

from foveate.workers.learners import attention, state
from foveate.workers.transfer import collective, rendezvous
from foveate.workers.transfer.collective import Channel, Manifest
from tests import tiny
from tests.support import rig as rigs
from tests.support.apart import EngineApart
from tests.support.inputs import configure, made_up_lessons, mixed_prompts
from tests.support.learning import (
    BACKENDS,
    assert_gradients_equal_stock,
    expected_gradients,
    gradients,
    learner_for,
)
from tests.support.rig import Rig
from tests.support.stock import relative_error
from tests.workers.test_contract import PLAIN_ROWS, assert_trains_with_parity

HALF = "model.dtype=bfloat16"

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_rank")]


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    """50 million parameters, which stand out from the allocator's rounding."""
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_attention_heads": 8}
    sizes["initializer_range"] = 0.02
    return str(tiny.build("text", tmp_path_factory.mktemp("larger"), text=sizes))


def backend_settings(name):
    if name != "fsdp":
        pytest.importorskip("deepspeed")
    return BACKENDS[name]


def held():
    """What this process has taken from the driver, in use or not."""
    gc.collect()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize("family", tiny.NAMES)
def test_bfloat16_holds_parity_and_shares_prompts_on_the_kernel(
    checkpoint, family, monkeypatch, record_property
):
    tiled, in_tiles = set(), attention.in_tiles
    monkeypatch.setattr(attention, "in_tiles", lambda *a: tiled.add(a[0].dtype) or in_tiles(*a))
    config = configure(checkpoint(family), HALF, "learner.lr=3e-3")
    lessons = made_up_lessons(mixed_prompts(config))
    found, _, plain_rows_because = gradients(config, lessons, "cuda")
    assert (plain_rows_because is not None) == (family in PLAIN_ROWS)
    found = {name: torch.tensor(gradient) for name, gradient in found.items()}
    error = relative_error(found, expected_gradients(config, lessons, range(4)))
    record_property("gradient error", error)
    with Rig(config, device="cuda") as rig:
        record_property("parity gap", rig.gap(rig.sample(mixed_prompts(config))))
        assert_trains_with_parity(rig, 0.1)
    assert error < 0.1
    assert torch.bfloat16 not in tiled


@pytest.mark.parametrize("family", tiny.NAMES)
def test_float32_gives_the_stock_gradient_and_holds_parity(checkpoint, family):
    config = configure(checkpoint(family), "learner.max_tokens_per_pass=300")
    plain_rows_because = assert_gradients_equal_stock(config, device="cuda")
    assert (plain_rows_because is not None) == (family in PLAIN_ROWS)
    with Rig(config, device="cuda") as rig:
        assert_trains_with_parity(rig, 1e-3)


@pytest.mark.parametrize("offload", ["none", "optimizer"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_gives_the_stock_gradient(checkpoint, backend, offload):
    settings = *backend_settings(backend), f"learner.offload={offload}"
    config = configure(checkpoint("qwen2_5_vl"), *settings, "learner.max_tokens_per_pass=200")
    assert assert_gradients_equal_stock(config, device="cuda") is None


@pytest.mark.parametrize(
    "overrides",
    [
        [HALF, "algorithm.kl=0.1"],
        [HALF, "algorithm.kl=0.1", "model.lora.rank=4", "learner.gradient_checkpointing=true"],
        [HALF, "learner.offload=parameters"],
        ["model.dtype=float16"],
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_training_resumes_and_feeds_an_engine(checkpoint, tmp_path, backend, overrides):
    config = configure(checkpoint("qwen3_5"), *backend_settings(backend), *overrides)
    prompts = mixed_prompts(config)
    with Rig(config, device="cuda") as rig:
        rig.learner.assembly.backend.loss_scale.state[0] = 64
        assert rig.step(prompts).skipped == 0
        state.save(rig.learner.assembly.backend, str(tmp_path))
        lessons = rig.sample(prompts)
        expected = rig.learner.train(lessons, 2)
    resumed = learner_for(config, "cuda")
    state.restore(resumed.assembly.backend, str(tmp_path))
    update = resumed.train(lessons, 2)
    assert update.logprob_gap == pytest.approx(expected.logprob_gap, rel=1e-3)
    assert update.logprob_gap < 0.1
    assert update.grad_norm == pytest.approx(expected.grad_norm, rel=1e-2)


def test_an_nccl_channel_opens_beside_the_learners_group():
    """A GPU takes one rank of a group, so here nobody receives."""
    tensors = {"odd": torch.arange(7.0, device="cuda"), "large": torch.ones(2**24, device="cuda")}
    stream, (store, _) = iter(tensors.items()), rendezvous.serve("127.0.0.1", 60)
    Channel(store, "nccl", 0, 1).send(Manifest.of(tensors.items()), stream)
    torch.cuda.synchronize()
    assert next(stream, None) is None


@pytest.mark.parametrize(("transport", "gpu"), [("ipc", 0), ("nccl", 1)])
def test_weights_reach_an_engine_in_another_process(checkpoint, monkeypatch, transport, gpu):
    if torch.cuda.device_count() <= gpu:
        pytest.skip("needs two GPUs: NCCL allows one rank on each")
    monkeypatch.setattr(rigs, "create_engine", partial(EngineApart, gpu))
    with Rig(configure(checkpoint("qwen2_5_vl")), device="cuda", transport=transport) as rig:
        assert_trains_with_parity(rig, 1e-3)


def test_cuda_ipc_takes_many_buckets_and_keeps_no_buffer(larger, monkeypatch, record_property):
    monkeypatch.setattr(rigs, "create_engine", partial(EngineApart, 0))
    config = configure(larger, "learner.lr=1e-4")
    with Rig(config, device="cuda", transport="ipc") as rig:
        size = sum(tensor.nbytes for tensor in rig.learner.assembly.shapes.values())
        assert size > 4 * collective.BUCKET_BYTES
        for _ in range(2):
            assert rig.step(mixed_prompts(config)).logprob_gap < 1e-3
        gc.collect()
        before, began = torch.cuda.memory_allocated(), time.perf_counter()
        for _ in range(5):
            rig.sync()
        record_property("GB/s", 5 * size / 1e9 / (time.perf_counter() - began))
        assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_an_engine_sleeps_and_wakes(larger, engine):
    if engine == "vllm":
        pytest.importorskip("vllm")
    config = configure(larger, HALF)
    prompts = mixed_prompts(config)
    with Rig(config, engine, "cuda") as rig:
        weights = sum(2 * tensor.numel() for tensor in rig.learner.assembly.shapes.values())
        before = rig.sample(prompts)
        rig.learner.assembly.trim()
        taken = held if engine == "transformers" else lambda: -torch.cuda.mem_get_info()[0]
        awake = taken()
        rig.wait(rig.engine.sleep())
        assert awake - taken() > 0.8 * weights
        rig.wait(rig.engine.wake("weights"))
        rig.sync()
        rig.wait(rig.engine.wake("cache"))
        after = rig.sample(prompts)
        assert rig.gap(after) < 0.1
    if engine == "transformers":  # vLLM's batches, and so its rounding, depend on timing
        for then, now in zip(before, after, strict=True):
            for a, b in zip(then.episodes, now.episodes, strict=True):
                np.testing.assert_array_equal(a.logprobs, b.logprobs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_learner_leaves_the_gpu_and_comes_back(larger, backend, record_property):
    config = configure(larger, HALF, "learner.lr=1e-5", *backend_settings(backend))
    lessons = made_up_lessons(mixed_prompts(config))
    learner = learner_for(config, "cuda")
    *_, expected = (learner.train(lessons, step) for step in (1, 2))
    del learner
    gc.collect()
    torch.cuda.empty_cache()
    empty, learner = held(), learner_for(config, "cuda")
    learner.train(lessons, 1)
    learner.assembly.trim()
    resting = held() - empty
    learner.assembly.offload()
    record_property("MiB", (resting >> 20, (held() - empty) >> 20))
    assert resting > 11 * sum(tensor.numel() for tensor in learner.assembly.shapes.values())
    assert held() - empty < 0.2 * resting
    learner.assembly.reload()
    update = learner.train(lessons, 2)
    assert update.logprob_gap == pytest.approx(expected.logprob_gap, rel=1e-3)
    assert update.grad_norm == pytest.approx(expected.grad_norm, rel=1e-2)
