"""`learner.compile` changes no gradient, and compiles once for all layers, sizes and layouts."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from foveate.errors import UserError
from foveate.workers.learners import compiled_blocks
from tests.support.inputs import configure, mixed_prompts, random_groups
from tests.support.learning import BACKENDS, assert_gradients_equal_stock, learner_for
from tests.support.stock import relative_error

COMPILE = "learner.compile=true"
CHECKPOINTING = "learner.gradient_checkpointing=true"
RESHARDING = "learner.offload=parameters"  # a lone rank then frees its weights after a forward too
LENGTHS = (5, 1, 9, 3, 7), (40, 90, 2), (3, 3)  # of the completions, in each step

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def counter(monkeypatch):
    """Traces forward and backward as for Inductor, but needs no compiler."""
    monkeypatch.setattr(
        compiled_blocks, "BACKEND", counter := CompileCounterWithBackend("aot_eager")
    )
    return counter


def trained(config, counter):
    """Return AdamW's first moments, the last step's metrics, and the graphs after each step."""
    learner, prompts, graphs = learner_for(config), mixed_prompts(config), []
    at_start, sharded = counter.frame_count, learner.sharded
    for step, lengths in enumerate(LENGTHS, 1):
        update = learner.train(random_groups(prompts, lengths), step)
        graphs.append(counter.frame_count - at_start)
    return {name: sharded.backend.momentum(name) for name in sharded.trained}, update, graphs


def assert_trains_as_without(counter, model, *overrides):
    overrides = "learner.max_tokens_per_pass=200", *overrides
    found, update, graphs = trained(configure(model, COMPILE, *overrides), counter)
    expected, eager, _ = trained(configure(model, *overrides), counter)
    assert found.keys() == expected.keys()
    assert relative_error(found, expected) < 1e-4
    assert update.details == pytest.approx(eager.details, rel=1e-2)
    assert update.unpacked_reason == eager.unpacked_reason
    return graphs


def test_one_set_of_graphs_serves_every_layer_pass_and_recomputation(checkpoint, counter):
    graphs = assert_trains_as_without(counter, checkpoint("qwen2_5_vl"), CHECKPOINTING, RESHARDING)
    assert graphs == [6, 6, 6]
    assert not any("down_proj" in graph.code for graph in counter.graphs)
    assert any("up_proj" in graph.code for graph in counter.graphs)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "overrides", "most"),
    [
        ("qwen2_5_vl", ["model.lora.rank=4", "algorithm.kl=0.1", "algorithm.minibatches=2"], 11),
        ("qwen3_5_moe", BACKENDS["zero2"], 9),
        ("gemma3", [], 4),
    ],
    ids=["adapter and reference", "recurrent layers and experts on ZeRO-2", "padded batches"],
)
def test_graphs_stay_few(checkpoint, counter, family, overrides, most):
    graphs = assert_trains_as_without(counter, checkpoint(family), *overrides)
    assert 0 < graphs[1] == graphs[2] <= most


@pytest.mark.wide
def test_inductor_gives_the_stock_gradient(checkpoint):
    overrides = COMPILE, CHECKPOINTING, RESHARDING, "learner.max_tokens_per_pass=200"
    assert assert_gradients_equal_stock(configure(checkpoint("qwen2_5_vl"), *overrides)) is None


@pytest.mark.wide
def test_zero3_gives_the_stock_gradient(checkpoint, counter):
    overrides = COMPILE, *BACKENDS["zero3"], "learner.max_tokens_per_pass=200"
    assert assert_gradients_equal_stock(configure(checkpoint("text"), *overrides)) is None
    assert counter.frame_count == 1 + 4  # with the trial of the compiler


@pytest.mark.wide
def test_a_missing_compiler_is_reported_before_the_model_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with (
        torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "g++"),)}),
        pytest.raises(UserError, match=r"C\+\+ compiler.*Install g\+\+.*learner.compile=false"),
    ):
        learner_for(configure(str(tmp_path), COMPILE))


def test_compiling_that_the_environment_turns_off_is_reported(tmp_path, counter, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.raises(UserError, match="Unset TORCHDYNAMO_DISABLE"):
        learner_for(configure(str(tmp_path), COMPILE))
