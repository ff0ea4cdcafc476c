"""The learner follows planted routes, as stock Transformers does when it is forced the same way."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from foveate.workers.learners import compiled_blocks
from foveate.workers.learners.prefix_check import PrefixCheck
from foveate.workers.models.loading import Pretrained
from tests.support.forked import Script, StockRows
from tests.support.inputs import configure, mixed_prompts, random_groups
from tests.support.learning import BACKENDS, gradients, learner_for
from tests.support.routes import (
    REPLAY,
    Planter,
    assert_gradients_equal_forced_stock,
    build_text_mixture,
    planted_case,
    routers_of,
    without_routes,
)
from tests.support.stock import Stock, relative_error

SMALL_PASSES = "learner.max_tokens_per_pass=200"
CHECKPOINTING = "learner.gradient_checkpointing=true"
WIDE = pytest.mark.wide
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
LINEAR |= {"linear_num_key_heads": 2, "shared_expert_intermediate_size": 96, "head_dim": 32}

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture
def config_for(checkpoint):
    return lambda *overrides: configure(checkpoint("qwen3_vl_moe"), REPLAY, *overrides)


@pytest.fixture
def padded(monkeypatch):
    monkeypatch.setattr(PrefixCheck, "on_text", lambda x, _: setattr(x, "unpacked_reason", "test"))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_vl_moe", []),
        ("qwen3_vl_moe", [SMALL_PASSES, CHECKPOINTING]),
        pytest.param("qwen3_5_moe", [CHECKPOINTING], marks=WIDE),
        ("llama4", []),
        pytest.param("qwen3_vl_moe", [*BACKENDS["zero2"], SMALL_PASSES], marks=WIDE),
        pytest.param("qwen3_vl_moe", [*BACKENDS["zero3"], CHECKPOINTING], marks=WIDE),
    ],
)
def test_gradients_equal_the_forced_references(checkpoint, family, overrides):
    config = configure(checkpoint(family), REPLAY, *overrides)
    assert assert_gradients_equal_forced_stock(config) is None


@pytest.mark.ranks
@pytest.mark.parametrize("backend", ["fsdp", pytest.param("zero3", marks=WIDE)])
def test_on_two_ranks(config_for, two_ranks, backend):
    config = config_for(*BACKENDS[backend], SMALL_PASSES, CHECKPOINTING)
    assert assert_gradients_equal_forced_stock(config, two_ranks) is None


def test_in_padded_batches(config_for, padded):
    assert assert_gradients_equal_forced_stock(config_for(CHECKPOINTING)) == "test"


def test_with_an_adapter(config_for, saved_adapter):
    config = config_for(f"model.lora.adapter={saved_adapter('qwen3_vl_moe')}", CHECKPOINTING)
    assert assert_gradients_equal_forced_stock(config) is None


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("Qwen3MoeConfig", {"mlp_only_layers": [0], "norm_topk_prob": False}),
        pytest.param("Qwen3MoeConfig", {"norm_topk_prob": True}, marks=WIDE),
        pytest.param("Qwen2MoeConfig", {"shared_expert_intermediate_size": 96}, marks=WIDE),
        pytest.param("Qwen3NextConfig", LINEAR, marks=WIDE),
        pytest.param("MixtralConfig", {"num_local_experts": 4}, marks=WIDE),
        pytest.param("OlmoeConfig", {}, marks=WIDE),
    ],
)
def test_a_text_mixture(tmp_path, kind, fields):
    config = configure(build_text_mixture(kind, tmp_path, **fields), REPLAY)
    assert_gradients_equal_forced_stock(config)


@WIDE
def test_compiled_blocks_follow_them_with_no_graph_for_a_size(config_for, monkeypatch):
    monkeypatch.setattr(
        compiled_blocks, "BACKEND", counter := CompileCounterWithBackend("aot_eager")
    )
    torch.compiler.reset()
    config = config_for("learner.compile=true", SMALL_PASSES, CHECKPOINTING)
    assert assert_gradients_equal_forced_stock(config) is None
    assert 1 < counter.frame_count <= 8


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_turns_and_forks_whose_common_prefix_has_other_routes(config_for, request, layout):
    if layout == "padded":
        request.getfixturevalue("padded")
    config = config_for()
    script, planter = Script(config), Planter(config)
    group = script.windowed()
    episodes = (planter.forked(script, e, shift=n) for n, e in enumerate(group.episodes))
    group = replace(group, episodes=tuple(episodes))
    reference = StockRows(config, script)
    planter.force(reference.model)
    found = {name: torch.tensor(each) for name, each in gradients(config, [group])[0].items()}
    assert relative_error(found, reference.gradients(group)) < 1e-5


def test_a_common_prefix_is_shared_as_far_as_its_routes_are_equal(config_for):
    config = config_for()
    script, learner, tokens = Script(config), learner_for(config), []
    group = script.windowed()
    learner.sharded.model.get_input_embeddings().register_forward_hook(
        lambda module, inputs, output: tokens.append(output.shape[1])
    )

    def tokens_run(episodes):
        tokens.clear()
        learner.probe([replace(group, episodes=tuple(episodes))])
        return sum(tokens)

    tokens_run(group.episodes)  # which runs the check of packing too
    equal, unequal = (
        tokens_run(
            Planter(config).forked(script, e, step * n) for n, e in enumerate(group.episodes)
        )
        for step in (0, 1)
    )
    assert tokens_run(group.episodes) == equal < unequal


def as_sampled_by(stock, rows, groups, banned):
    """Return the groups with the stock model's log-probs in the place of the engine's."""
    with torch.no_grad():
        return [
            replace(
                group,
                episodes=tuple(
                    replace(e, logprobs=stock.logprobs(*row, e.ids, banned).numpy())
                    for e in group.episodes
                ),
            )
            for row, group in zip(rows, groups, strict=True)
        ]


@pytest.mark.parametrize(
    "overrides", [pytest.param([], marks=WIDE), ["model.lora.rank=2"]], ids=["copy", "adapter"]
)
def test_old_logprobs_and_the_probe_replay_and_the_reference_does_not(config_for, overrides):
    terms = "algorithm.kl=0.1", "algorithm.kl_estimator=k2", "algorithm.minibatches=2"
    config = config_for(*terms, "learner.lr=1e-12", *overrides)
    groups, rows, forced = planted_case(config)
    groups = [x.piece(range(4)) for x in groups]  # those with an advantage
    banned = Pretrained(config.model).banned_ids
    groups = as_sampled_by(forced, rows, groups, banned)
    free = as_sampled_by(Stock(config.model.name).load(), rows, groups, banned)
    planted, own = (
        np.concatenate([e.logprobs for x in each for e in x.episodes]) for each in (groups, free)
    )
    learner = learner_for(config)
    assert learner.probe(groups).logprob_gap < 1e-5 < 0.05 < np.abs(planted - own).mean()
    assert learner.probe(without_routes(free)).logprob_gap < 1e-5
    update = learner.train(groups, 1)
    assert update.logprob_gap < 1e-5
    assert update.details["policy/kl"] == pytest.approx(((planted - own) ** 2 / 2).mean(), rel=1e-3)


def test_a_teacher_routes_for_itself(config_for, checkpoint):
    """It is the model itself, so only the planted routes part the two."""
    config = config_for(f"algorithm.teacher={checkpoint('qwen3_vl_moe')}", "learner.lr=1e-12")
    learner, groups = learner_for(config), random_groups(mixed_prompts(config)[:1])
    planted = list(map(Planter(config).group, groups))
    assert learner.train(planted, 1).details["policy/teacher_kl"] > 0.01
    assert learner.train(groups, 2).details["policy/teacher_kl"] < 1e-6


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_the_metrics_count_each_route_once_and_no_padding(config_for, request, layout):
    if layout == "padded":
        request.getfixturevalue("padded")
    config = config_for(CHECKPOINTING)
    groups, rows, stock = planted_case(config)
    group, own = groups[0].piece(range(4)), {}
    for layer, router in routers_of(stock.model).items():
        router.register_forward_hook(lambda _, __, x, n=layer: own.update({n: x[0].topk(2)[1]}))
    planted, chosen = [], []
    for index, episode in enumerate(group.episodes):
        stock.logprobs(*rows[0], episode.ids, [])
        (routes,), first = episode.routes, len(group.prompt.ids) * (index and layout == "packed")
        planted.append(np.concatenate([routes.context, routes.reply])[first:])
        chosen.append(np.stack(list(own.values()), 1)[first:-1])
    planted, chosen = np.sort(np.concatenate(planted)), np.sort(np.concatenate(chosen))
    known = planted[..., 0] >= 0
    details = learner_for(config).train([group], 1).details
    assert details["routing/missing_share"] == pytest.approx(1 - known.mean())
    differs = (planted != chosen).any(-1)
    assert details["routing/mismatch_share"] == pytest.approx(differs[known].mean())
    assert 0 < details["routing/missing_share"] < details["routing/mismatch_share"] < 1
