"""How a config's YAML is read: scalars, `yes` and `no`, and limits."""

import inspect
import json
import threading
import tracemalloc
from pathlib import Path

import pytest
import yaml

from foveate.config_file import dump_config, load_config
from foveate.config_file.booleans import BUILT_IN_BOOLEANS
from foveate.config_file.parser import SAVED_HEADER
from foveate.errors import UserError
from foveate.workers.rewards.built_in import BUILT_IN

LEAST = {"model": {"name": "org/model"}, "data": {"train": "a.csv"}, "output": "out"}
RELEASE = Path(__file__).parents[1] / "releases" / "80a1894"

MINE = """
raise RuntimeError("Loading a config must not run this file.")

def graded(sample, unknown, strict=True, word="x", *, loud: bool | None = None): ...

class Game:
    def __init__(self, hints: bool, reply: str): ...
"""


@pytest.fixture(params=["file", "override"])
def load(request, tmp_path):
    """Load settings that are written as `dotted.key=YAML`, from a file or as overrides."""
    (tmp_path / "mine.py").write_text(MINE)

    def load(*settings):
        sections = {"model": ["name: org/model"], "data": ["train: a.csv"]}
        top = {"output": "out", "rewards": "cer"}
        for key, _, text in (each.partition("=") for each in settings * (request.param == "file")):
            section, _, name = key.partition(".")
            if name:
                sections.setdefault(section, []).append(f"{name}: {text}")
            else:
                top[key] = text
        top |= {key: "".join(f"\n  {line}" for line in lines) for key, lines in sections.items()}
        (tmp_path / "run.yaml").write_text("".join(f"{key}: {top[key]}\n" for key in top))
        return load_config(tmp_path / "run.yaml", settings * (request.param == "override"))

    return load


def test_scalars_are_those_of_yaml_1_2(load):
    config = load(
        "train.steps=010",
        "rewards=[{use: a, args: {v: [0123, '0123', 0o17, 1:30, 1e3, 1_000, 2024-01-02, y, =]}}]",
    )
    assert config.train.steps == 10
    assert config.rewards[0].args["v"] == [
        123,
        "0123",
        15,
        "1:30",
        1e3,
        1000,
        "2024-01-02",
        "y",
        "=",
    ]


@pytest.mark.parametrize(
    "setting",
    [
        "learner.lr=no",
        "algorithm.kl=on",
        "cluster.timeout_s=1:30",
        "learner.lr=false",
        "rollout.top_k=true",
        "learner.replicas=true",
        "learner.zero_stage=true",
        "learner.part_lr={vision: false}",
    ],
)
def test_a_number_must_be_one(load, setting):
    with pytest.raises(UserError, match=rf"^{setting.partition('=')[0]}: .*number"):
        load(setting)


def test_yes_and_no_are_what_their_place_takes(load, caplog):
    config = load(
        "data.shuffle=no",
        "data.columns={answer: no, images: [on]}",
        "cluster.colocate=Off",
        "learner.gradient_checkpointing=yes",
        "model.template_args={enable_thinking: no, word: 'no'}",
        "environment={use: 'mine.py:Game', args: {hints: on, reply: on}}",
        "rewards=[{use: exact_match, args: {tagged: no}},"
        " {use: judge, args: {model: no, request: {stream: off}}},"
        " {use: 'mine.py:graded', args: {strict: no, word: no, loud: YES, unknown: {yes: 'no'}}}]",
    )
    got = [config.data.shuffle, config.data.columns.answer, config.data.columns.images]
    got += [config.cluster.colocate, config.learner.gradient_checkpointing]
    got += [config.model.template_args, config.environment.args, *(r.args for r in config.rewards)]
    assert yaml.safe_load(yaml.safe_dump(got)) == [  # which also refuses a subclass of str
        *(False, "no", ["on"], False, True),
        {"enable_thinking": False, "word": "no"},
        {"hints": True, "reply": "on"},
        {"tagged": False},
        {"model": "no", "request": {"stream": False}},
        {"strict": False, "word": "no", "loud": True, "unknown": {"yes": "no"}},
    ]
    assert caplog.messages == []


def test_a_no_for_gymnasium_is_false(load):
    given = "{id: FrozenLake-v1, actions: [no, yes], kwargs: {is_slippery: no}}"
    args = load(f"environment={{use: gymnasium, args: {given}}}").environment.args
    assert (args["actions"], args["kwargs"]) == (["no", "yes"], {"is_slippery": False})


def test_a_no_that_could_be_either_is_text_with_a_warning(load, caplog):
    config = load("rewards=[{use: 'mine.py:graded', args: {unknown: no}}]")
    assert config.rewards[0].args == {"unknown": "no"}
    assert "rewards.0.args.unknown: no is read as text" in caplog.text


def test_the_loader_knows_the_built_in_rewards_booleans():
    for reward in BUILT_IN.values():
        for name, parameter in inspect.signature(reward).parameters.items():
            assert ("bool" in str(parameter.annotation)) == (name in BUILT_IN_BOOLEANS), name


def test_curly_quotes_get_a_warning_unless_they_are_quoted(load, caplog):
    load("rollout.stop=['\u201ca\u201d', \u201ca\u201d or \u201cb\u201d]")
    assert caplog.messages == []
    load("rollout.stop=[\u201c</answer>\u201d]")
    assert "curly quotes" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(tmp_path, encoding):
    text = yaml.safe_dump(LEAST | {"rewards": "cer"}) + "environment:\n  use: |\n    \xe9\n    b\n"
    (tmp_path / "run.yaml").write_text(text, encoding, newline="\r\n")
    assert load_config(tmp_path / "run.yaml").environment.use == "\xe9\nb\n"


@pytest.mark.parametrize(
    ("content", "fix"),
    [
        (b"train:\n\tsteps: 3", "spaces in place of tabs"),
        ("train:\n\xa0\xa0steps: 3".encode(), "special space"),
        (b"# caf\xe9\n", "UTF-8"),
        (b"a: 1\n---\nb: 2", "one document"),
        (b"%YAML 1.3\n---\na: 1", "unknown version"),
        (rb'a: "C:\Users"', "single quotes"),
        (b"train: {steps: 1,000}", "leave out its comma"),
        (b"rewards: {use: a, args: {n: 1,000}}", "leave out its comma"),
        (b"train: {steps:3}", "space after the colon"),
        (b"output: 2024", "put it in quotes"),
    ],
)
def test_a_slip_in_a_file_gets_its_fix(tmp_path, content, fix):
    (tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(UserError, match=fix):
        load_config(tmp_path / "run.yaml")


def laughs(first, join):
    levels = [f"a{n}: &a{n} {join(', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 12)]
    return f"{{a0: &a0 {first}, {', '.join(levels)}}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (laughs("[x, x]", "[{}]".format), "too large"),
        (laughs("{k: v}", "{{<<: [{}]}}".format), "too large"),
        (f"{{a: &a {'x' * 9000}, b: [{', '.join(['*a'] * 99)}]}}", "too large"),
        ("x" * 2**20, "too large"),
        ("&a {b: [*a]}", "cycle"),
        ("&a {<<: *a}", "cycle"),
        ("[" * 40 + "]" * 40, "nested too deeply"),
        ("[&a0 [], " + ", ".join(f"&a{n + 1} [*a{n}]" for n in range(40)) + "]", "nested too"),
        ("{<<: {a: 1}, b: 1, b: 2}", "b is given twice"),
        ("{a: 0x_}", "malformed"),
        ("{a: ${KEY}}", "put a variable in quotes"),
    ],
    ids=lambda value: value[:12],
)
def test_yaml_past_a_limit_is_refused_in_little_memory(load, text, message):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            load(f"tracking.wandb={text}")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_aliases_and_merges_work_and_an_override_changes_one_place(tmp_path):
    rewards = "[&r {use: a, args: &args {x: 1}}, {<<: *r, weight: 2}, {use: b, args: *args}]"
    (tmp_path / "run.yaml").write_text(f"{yaml.safe_dump(LEAST)}rewards: {rewards}")
    config = load_config(tmp_path / "run.yaml", ["rewards.0.args.x=5"])
    assert [(r.weight, r.args["x"]) for r in config.rewards] == [(1, 5), (2, 1), (1, 1)]


@pytest.mark.parametrize("writer", ["today", "release"])
def test_a_saved_text_that_looks_like_something_else_stays_text(tmp_path, writer):
    texts = ["089", "0123", "0o17", "-.5", "no", "y", "1:30", "null", "2024-01-02", "=", "1.0"]
    texts += ["1e3"] * (writer == "today")  # the release itself read that as a number
    config = load_config(LEAST | {"rewards": {"use": "a", "args": {"v": [*texts, 1e-6, 89]}}})
    released = SAVED_HEADER + yaml.safe_dump(config.model_dump(mode="json"))
    (tmp_path / "config.yaml").write_text(dump_config(config) if writer == "today" else released)
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize("run", ["full", "lora"])
def test_a_released_config_loads_to_the_values_that_it_holds(run, tmp_path):
    text = (RELEASE / run / "config.yaml").read_text().replace("/tmp/foveate-release", str(RELEASE))
    (tmp_path / "config.yaml").write_text(text)
    loaded = load_config(tmp_path / "config.yaml").model_dump(mode="json", exclude_unset=True)
    assert json.dumps(loaded, sort_keys=True) == json.dumps(yaml.safe_load(text), sort_keys=True)


def test_a_boolean_word_in_an_agents_args(tmp_path):
    (file := tmp_path / "mine.py").write_text("def run(task, base_url, hints: bool): ...")
    config = load_config(LEAST, [f"environment={{agent: '{file}:run', args: {{hints: yes}}}}"])
    assert config.environment.args["hints"] is True


class Grader:
    pass


def test_python_values_in_args():
    def config(value):
        return load_config(LEAST | {"rewards": {"use": "a", "args": {"v": value}}})

    assert isinstance(config(Grader()).rewards[0].args["v"], Grader)
    saved = yaml.safe_load(dump_config(config([Grader(), json.dumps])))
    with pytest.raises(UserError, match=r"args\.v\.0 was <Python object: Grader>"):
        load_config(saved)
    with pytest.raises(UserError, match=r"args\.v: this lock cannot be sent"):
        config(threading.Lock())
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(UserError, match="holds itself"):
        config(cycle)
