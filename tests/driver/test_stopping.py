"""What a run saves and says when Ctrl-C, the user's code or an empty loss stops it."""

import asyncio
import contextlib
import os
import signal
import threading
from dataclasses import replace

import pytest

from foveate.errors import BatchLost, UserError
from foveate.orchestrator.training.signals import Terminated
from tests.driver.scripted import REWARDS, STEPS, Engine, Learner
from tests.driver.signals import send_to_the_driver


def press_again(_=None):
    send_to_the_driver(signal.SIGINT)


def own_code(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    return f"{tmp_path}/mine.py:mine"


@pytest.mark.parametrize(("during", "saved"), [("generate", 1), ("train", 2), ("broadcast", 2)])
def test_ctrl_c_saves_the_last_whole_step(scripted, ctrl_c, during, saved):
    scripted.once(during, ctrl_c, step=2)
    with pytest.raises(KeyboardInterrupt):
        scripted.train()
    assert scripted.saved == {saved: STEPS[:saved]}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    scripted.train()
    assert scripted.weights == STEPS


def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_output(scripted, ctrl_c):
    reader, writer = os.pipe()
    scripted.once("train", lambda _: (os.close(reader), ctrl_c(_)), step=2)
    with (
        open(writer, "w") as pipe,
        contextlib.redirect_stdout(pipe),
        pytest.raises(KeyboardInterrupt),
    ):
        scripted.train()
    assert list(scripted.saved) == [2]


def test_ctrl_c_saves_in_a_notebook_too(scripted, ctrl_c):
    async def cell():
        scripted.train()

    scripted.once("train", ctrl_c, step=2)
    loop = asyncio.new_event_loop()
    with contextlib.closing(loop), pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(cell())
    assert list(scripted.saved) == [2]


@pytest.mark.parametrize("hangs", ["train", "save"])
def test_a_second_ctrl_c_waits_for_nothing(scripted, ctrl_c, monkeypatch, hangs):
    monkeypatch.setattr("foveate.orchestrator.training.signals._ECHO_S", 0)
    scripted.once("train", ctrl_c, step=2)
    scripted.once(hangs, lambda actor: (press_again(), actor.died.wait(60)), step=2)
    with pytest.raises(KeyboardInterrupt):
        scripted.train()
    assert scripted.saved == {} and scripted["learner-0"].is_dead


def test_a_second_ctrl_c_ends_code_in_the_driver(scripted, ctrl_c, monkeypatch, tmp_path):
    monkeypatch.setattr("foveate.orchestrator.training.signals._ECHO_S", 0)
    stuck = "import signal\ndef mine(r):\n    while True: signal.raise_signal(signal.SIGINT)"
    with pytest.raises(KeyboardInterrupt):
        scripted.train(f"algorithm.advantage={own_code(tmp_path, stuck)}")
    assert scripted["learner-0"].is_dead


def test_one_ctrl_c_that_arrives_twice_still_saves(scripted, ctrl_c, monkeypatch):
    monkeypatch.setattr("foveate.orchestrator.training.signals._ECHO_S", 600)
    scripted.once("train", lambda _: (ctrl_c(_), press_again()), step=2)
    with pytest.raises(KeyboardInterrupt):
        scripted.train()
    assert list(scripted.saved) == [2]


@pytest.mark.parametrize("fault", ["1 / 0", "sys.exit()", "None"])
def test_an_advantage_that_fails_costs_no_finished_step(scripted, tmp_path, fault):
    source = f"import sys\nleft = [1, 2]\ndef mine(r): return r if left and left.pop() else {fault}"
    with pytest.raises(UserError, match=r"algorithm\.advantage"):
        scripted.train(f"algorithm.advantage={own_code(tmp_path, source)}")
    assert scripted.saved == {2: STEPS[:2]}


def test_an_engine_stops_generating_a_batch_that_is_dropped(scripted, sigterm):
    cancelled = threading.Event()

    class Endless(Engine):
        async def generate(self, requests, sampling):
            async for finished in super().generate(requests, sampling):
                try:
                    if self.version:
                        await asyncio.to_thread(sigterm, None)
                        await asyncio.Event().wait()
                except asyncio.CancelledError:
                    cancelled.set()
                    raise
                yield finished

    seen = []
    scripted.stand_ins["RolloutActor"] = Endless
    scripted.once("save", lambda _: seen.append(cancelled.wait(10)))  # the engine is still alive
    with pytest.raises(Terminated):
        scripted.train()
    assert seen == [True]


def truncating(steps):
    """An engine whose replies all run out of tokens in these steps."""

    class Truncating(Engine):
        async def generate(self, requests, sampling):
            finish = "length" if self.version + 1 in steps else "stop"
            async for index, episodes in super().generate(requests, sampling):
                yield index, tuple(replace(each, finish=finish) for each in episodes)

    return Truncating


@pytest.mark.parametrize(
    ("steps", "truncated", "said", "saved"),
    [
        (9, range(9), "Steps 1 to 5", 4),
        (4, range(9), "Steps 1 to 4", 3),
        (20, [1, *range(3, 20)], "Steps 3 to 12", 11),
        (1, range(9), "Step 1", 0),
        (9, range(2, 9), "Steps 2 to 6", 5),
    ],
)
def test_a_run_whose_episodes_are_all_masked_saves_and_stops(
    scripted, steps, truncated, said, saved
):
    scripted.stand_ins["RolloutActor"] = truncating(truncated)
    with pytest.raises(UserError, match=rf"{said}: no episode .* algorithm\.mask_truncated=false"):
        scripted.train("algorithm.mask_truncated=true", f"train.steps={steps}")
    assert list(scripted.saved) == [saved]
    assert len(scripted.train(f"train.steps={steps}")) == steps


def test_a_masked_step_whose_batch_is_lost_counts_once(scripted):
    class Bereft(Learner):
        def train(self, *arguments):
            is_lost = len(scripted.arguments("train")) == 2
            return BatchLost("gone.") if is_lost else super().train(*arguments)

    scripted.use_learner(Bereft)
    scripted.stand_ins["RolloutActor"] = truncating(range(9))
    with pytest.raises(UserError, match="Steps 1 to 5: no episode"):
        scripted.train("algorithm.mask_truncated=true", "train.steps=9")


def test_a_few_masked_steps_are_counted_and_pass(scripted, caplog):
    scripted.stand_ins["RolloutActor"] = truncating([1, 2, *range(4, 12)])
    scripted.train("algorithm.mask_truncated=true", "train.steps=4")
    metrics = scripted.train("algorithm.mask_truncated=true", "train.steps=11")
    counts = [(row["completions/trained"], row["completions/masked"]) for row in metrics]
    assert counts == [(0, 6), (0, 6), (6, 0), *[(0, 6)] * 8]
    assert "algorithm.mask_truncated leaves those out" in caplog.text


@pytest.mark.parametrize(
    ("result", "said"), [("None", "Every reward was None"), ("1 / 0", "since mine failed")]
)
def test_a_run_without_any_reward_stops(scripted, tmp_path, result, said):
    use = own_code(tmp_path, f"def mine(sample):\n    return {result}")
    with pytest.raises(UserError, match=f"Steps 1 to 5: no episode .*{said}"):
        scripted.train(f"rewards={{use: '{use}', max_failed_share: 1}}", "train.steps=9")


def test_zero_variance_groups_only_warn(scripted, caplog):
    assert len(scripted.train(f"rewards={REWARDS}:the_answer", "train.steps=7")) == 7
    assert "no group's rewards differ" in caplog.text


def test_masking_replies_that_can_never_end_is_refused(scripted):
    settings = "algorithm.mask_truncated=true", "rollout.ignore_eos=true"
    with pytest.raises(UserError, match=r"ignore_eos .* algorithm\.mask_truncated"):
        scripted.train(*settings)
    assert scripted.train(*settings, "rollout.stop=END", "train.steps=1")[-1]["step"] == 1
