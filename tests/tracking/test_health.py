import pytest

from foveate.workers.tracking.health import Health
from foveate.workers.tracking.report.curves import summary

SOUND = {"reward/flat_groups": 0.5, "completions/truncated": 0.1, "policy/entropy": 1.0}


def warnings(changes, steps=range(5, 10), ignore_eos=False):
    health = Health(ignore_eos)
    rows = (
        {"step": step, "reward/mean": step / 10} | SOUND | (changes if step in steps else {})
        for step in range(1, 12)
    )
    return [warning for row in rows for warning in health.see(row)]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"reward/mean": 0.7, "reward/flat_groups": 1}, "the reward is constant at 0.7"),
        ({"reward/flat_groups": 1}, "no group's rewards differ"),
        ({"completions/truncated": 0.6}, "most completions (at least 60%) were truncated"),
        (
            {"episodes/forked": 0.95, "episodes/sequences": 9},
            "nearly every turn forks (at least 95",
        ),
        ({"grad_norm": float("inf")}, "no gradient was finite"),
        ({"policy/entropy": 0.05}, "entropy has collapsed from 1 to 0.05"),
    ],
)
def test_a_lasting_sign_warns_once_and_a_passing_one_never(changes, said):
    (warning,) = warnings(changes)
    assert warning.startswith(f"Steps 5 to 7: {said}")
    assert warnings(changes, steps=[4, 5, 7, 8]) == []


def test_the_report_warns_of_stored_gradients_that_were_not_finite():
    def warned(row):
        return summary(({"step": step} | row for step in (1, 2, 3)), False)["warnings"]

    (warning,) = warned({"grad_norm": None})
    assert "no gradient was finite" in warning
    assert warned({"grad_norm": 1.0}) == warned({}) == []


def test_the_reward_is_not_blamed_when_no_episode_is_in_the_loss():
    assert warnings({"reward/mean": 0, "reward/flat_groups": 1, "completions/trained": 0}) == []


def test_equal_rewards_are_sound_beside_a_teacher():
    assert warnings({"reward/mean": 0, "reward/flat_groups": 1, "policy/teacher_kl": 0.1}) == []


def test_a_steady_mean_and_wanted_truncation_are_sound():
    assert warnings({"reward/mean": 0.5}) == []
    assert warnings({"episodes/forked": 0.25, "episodes/sequences": 9}) == []
    assert warnings({"grad_norm": float("inf"), "loss_scale": 1024}) == []
    assert warnings({"completions/truncated": 1}, ignore_eos=True) == []
