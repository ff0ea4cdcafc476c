import re
import signal

import pytest

from tests.chaos.test_engines import PAIRS
from tests.chaos.trial import Fault, after_step, freeze, kill, once_saved, signalling, wait_until
from tests.support.learning import BACKENDS

pytestmark = [pytest.mark.ray, pytest.mark.chaos]


@pytest.mark.parametrize("backend", ["FSDP2", "ZeRO-3"])
def test_a_rank_dies(trial, undisturbed, backend):
    run = trial(*PAIRS, *BACKENDS["zero3"] * (backend == "ZeRO-3"), steps=12).run(
        Fault(f"{backend} rank, killed in backward", 2, "backward", "learner-1", kill),
        Fault(
            f"{backend} rank, killed in mid-broadcast",
            5,
            "broadcast",
            "learner-0",
            kill,
            once_saved(4),
        ),
        Fault(
            f"{backend} rank, killed in mid-save",
            9,
            "half saved",
            "learner-1",
            kill,
            after_step(10),
        ),
    )
    run.assert_whole(like=undisturbed(run))
    assert run.recovered == 3
    for origin in "the initial weights", "step 4", "step 6":
        assert f"The learners start again from {origin}." in run.log


def test_a_rank_dies_in_a_pass_that_it_shares(trial, undisturbed):
    name = "a rank that shares its passes, killed in backward"
    run = trial("learner.context_parallel=2", steps=4)
    run.run(Fault(name, 3, "backward", "learner-1", kill, once_saved(2)))
    run.assert_whole(like=undisturbed(run))
    assert run.recovered == 1
    assert "The learners start again from step 2." in run.log
    rows = {
        (e.trained, e.who.partition(".")[0]): e.rows for e in run.events if e.kind == "training"
    }
    assert all(rows[step, "learner-0"] == rows[step, "learner-1"] for step in range(1, 5))


def test_a_rank_dies_at_each_point_of_a_save_and_only_that_save_is_lost(trial, undisturbed):
    def is_the_last_write(event):
        return event.kind == "mid-write" and event.saved == 8 and event.who.startswith("learner-1")

    def hold_it(trial, event):
        if is_the_last_write(event):
            wait_until(lambda: "again from step 6." in trial.log, 200, "the rank was not killed")

    def is_held(trial):
        return any(map(is_the_last_write, trial.events))

    run = trial(*PAIRS, steps=10).run(
        Fault("a rank, killed as it stages", 3, "staging", "learner-1", kill),
        Fault("a rank, killed in mid-write", 5, "mid-write", "learner-0", kill, after_step(6)),
        Fault("a rank, killed after the index", 7, "indexed", "learner-0", kill, after_step(8)),
        Fault("a rank, killed as it trains and writes", 9, "backward", "learner-1", kill, is_held),
        watch=hold_it,
    )
    run.assert_whole(like=undisturbed(run))
    assert run.recovered == 4
    origins = re.findall(r"The learners start again from (.*)\.", run.log)
    assert origins == ["the initial weights", "step 2", "step 4", "step 6"]


def test_a_rank_freezes_and_then_another_dies_while_it_gathers(trial, undisturbed):
    run = trial(*PAIRS, steps=12).run(
        Fault("FSDP2 rank, frozen", 3, "backward", "learner-0", freeze),
        Fault("FSDP2 rank, killed while gathering", 7, "broadcast", "learner-1", kill),
    )
    run.assert_whole(like=undisturbed(run))
    assert "learner-0 missed its heartbeat" in run.log


@pytest.mark.vllm
def test_a_rank_dies_beside_vllm(trial):
    fault = Fault("a learner beside vLLM, killed", 4, "backward", "learner", kill)
    run = trial("rollout.engine=vllm").run(fault)
    run.assert_whole()
    assert {e.who for e in run.events if e.kind == "generating"} == {"rollout-0"}


def test_with_overlap_no_prompt_is_lost_or_trained_twice(trial):
    run = trial(*PAIRS, "train.max_staleness=2", "model.freeze=[vision, projector]", steps=16)
    run.run(
        Fault("async: an engine", 2, "generating", "rollout-0", kill),
        Fault("async: a preparer", 4, "preparing", "preparer", kill),
        Fault("async: a learner", 10, "backward", "learner-1", kill),
        Fault(
            "async: a broadcast",
            12,
            "broadcast",
            "learner-0",
            signalling(signal.SIGKILL, "rollout-1"),
        ),
    )
    run.assert_whole()
    assert run.recovered == 4
    assert 1 <= max(row["staleness/max"] for row in run.metrics) <= 2


def test_an_environment_dies_and_a_preparer_in_an_evaluation(trial, undisturbed):
    run = trial(
        "environment={use: 'events.py:Echo', max_turns: 2}",
        "data.eval=train.jsonl",
        "train.eval_every=3",
    )
    run.run(
        Fault("an environment, killed", 2, "playing", "environment", kill),
        Fault("a preparer, after a reset", 6, "after a reset", "preparer", kill),
        Fault("nothing, until the last rollout is over", 6, "training", "learner", lambda *_: None),
        Fault("a preparer, in an evaluation", 6, "preparing", "preparer", kill),
    )
    run.assert_whole(like=undisturbed(run))
    assert run.recovered == 3


def test_a_preparers_replacement_dies_as_it_starts_and_the_learners_stay(trial, undisturbed):
    run = trial().run(
        Fault("a preparer, killed", 2, "preparing", "preparer", kill),
        Fault("its replacement, killed", 2, "start", "preparer", kill),
    )
    run.assert_whole(like=undisturbed(run))
    assert run.recovered == 2
    assert "The learners start again" not in run.log


def test_under_sft_a_preparer_dies_and_then_a_rank(trial, undisturbed):
    run = trial("algorithm.name=sft", "data.columns.reply=answer", "learner.replicas=2", steps=8)
    run.run(
        Fault("sft: a preparer, killed", 2, "preparing", "preparer", kill),
        Fault("sft: a rank, killed in backward", 5, "backward", "learner-1", kill, once_saved(4)),
    )
    like = undisturbed(run)
    assert [row["loss"] for row in run.metrics] == [row["loss"] for row in like.metrics]
    assert run.weights == like.weights
    assert run.recovered == 2
    assert "The learners start again from step 4." in run.log
