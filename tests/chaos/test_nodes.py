"""Two hosts in network namespaces. The driver is on the head."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.chaos.test_engines import PAIRS, assert_no_step_was_undone
from tests.chaos.trial import Fault, wait_until
from tests.support.hosts import HEAD, WORKER, can_make_hosts, two_hosts
from tests.tiny.parts import TILE

pytestmark = [pytest.mark.ray, pytest.mark.chaos]

TAKE_THE_REST = """
import ray, sys
ray.init(sys.argv[1])
free = {"CPU": ray.available_resources()["CPU"]}
assert ray.util.placement_group([free], lifetime="detached").wait(30)
"""


@contextlib.contextmanager
def hosts(*cpus):
    if not can_make_hosts():
        pytest.skip("needs root and iproute2, for network namespaces")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, two_hosts(Path(folder), cpus) as both:
        yield both


@pytest.mark.parametrize(("how", "kind"), [("killed", "generating"), ("cut off", "backward")])
def test_a_node_with_one_of_each_role(trial, undisturbed, how, kind):
    with hosts(8, 8) as (head, worker):

        def strike(trial, event):
            there = {e.who.partition("-")[0] for e in trial.events if e.host == WORKER}
            assert there >= {"preparer", "rollout", "learner"}
            if how == "killed":
                worker.kill()
            else:
                worker.run("ip", "link", "set", "wire", "down")

        frozen = "model.freeze=[vision, projector]"  # so that stored features are lost too
        run = trial(*PAIRS, "data.preparers=2", frozen, steps=8, host=head, paced=False)
        fault = Fault(f"a node, {how}", 4, kind, "", strike)
        run.run(fault, cut_off=WORKER if how == "cut off" else None)
    run.assert_whole(like=undisturbed(run))
    assert run.recovered >= 1


def test_images_that_are_lost_before_the_learners_encode_them(trial, undisturbed):
    with hosts(8, 0) as (head, worker):

        def lose(trial, event):
            assert {e.who[:8] for e in trial.events if e.host == WORKER} == {"preparer"}
            time.sleep(2)  # the next step's rows are being prepared
            worker.kill()

        worker.start_ray(WORKER, 1)
        frozen = "model.freeze=[vision, projector]"
        # An object under 100 KB travels with its reference, and so cannot be lost.
        many_tiles = f"model.processor.size.longest_edge={6 * TILE}"
        run = trial("data.preparers=2", frozen, many_tiles, host=head, paced=False)
        run.run(Fault("a preparer's node, killed", 4, "backward", "learner", lose))
    run.assert_whole(like=undisturbed(run))
    assert_no_step_was_undone(run)
    assert "Encoding needs images that are gone" in run.log


def test_without_room_the_run_goes_on_and_takes_an_engine_back_later(trial, undisturbed):
    with hosts(10, 0) as (head, worker):

        def join():
            worker.start_ray(WORKER, 1)  # with room for one actor

        def lose(trial, event):
            assert [e.who[:7] for e in trial.events if e.host == WORKER and e.kind == "start"] == [
                "rollout"
            ]
            head.run(sys.executable, "-c", TAKE_THE_REST, f"{HEAD}:6379")
            worker.kill()

        def reload(trial, event):
            assert trial.engines_away == 1
            join()
            wait_until(lambda: not trial.engines_away, 200, "the engine did not come back")

        join()  # Ray spreads the two engines, and puts a role of one actor on the larger node
        run = trial("rollout.replicas=2", steps=8, host=head, paced=False).run(
            Fault("an engine's node, with no room elsewhere", 2, "backward", "learner", lose),
            Fault("room returns", 6, "scoring", "reward", reload),
        )
    run.assert_whole(like=undisturbed(run))
    engines = [{e.who for e in run.events if (e.kind, e.step) == ("generating", n)} for n in (5, 8)]
    assert list(map(len, engines)) == [1, 2]
