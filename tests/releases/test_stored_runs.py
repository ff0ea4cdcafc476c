"""Run folders that released versions wrote must resume, export and report in this one.

Each folder here is named after the release that made it, and is never made again. It holds a tiny
model, rows, a user's own code, and for each config a run of two steps. `NAME-continued.json` holds
the metrics that the same release gave for two further steps.
"""

import json
import logging
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import foveate
from foveate.orchestrator.cli import main
from foveate.orchestrator.cluster.connect import private_ray
from tests.support.needs import require

MADE_IN = "/tmp/foveate-release"  # the folder that their configs name
RUNS = [("80a1894", "full"), ("80a1894", "lora"), ("0.2.0", "stateful"), ("0.2.0", "sft")]


@pytest.fixture(params=RUNS, ids="-".join)
def run(request, tmp_path, monkeypatch):
    """A copy of a stored run, as if it had been made where the copy is."""
    release, name = request.param
    root = shutil.copytree(Path(__file__).with_name(release), tmp_path / release)
    saved = root / name / "config.yaml"
    saved.write_text(saved.read_text().replace(MADE_IN, str(root)))
    monkeypatch.chdir(root)
    return root / name


@pytest.fixture(scope="module")
def cluster():
    require("ray")
    with private_ray(include_dashboard=False, num_cpus=2, num_gpus=0):
        yield


def stored_metrics(run):
    return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


def test_a_finished_run_is_still_finished(run):
    assert foveate.train(run.with_suffix(".yaml")) == stored_metrics(run)


@pytest.mark.parametrize("run", RUNS[:3], ids="-".join, indirect=True)
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("rewards=wer", "rewards.wer was added"),
        ("data.system_prompt=Be brief.", "data.system_prompt was None, and is now 'Be brief.'"),
        ("data.eval=train.jsonl", "data.eval.0.path was test.jsonl, and is now train.jsonl"),
    ],
)
def test_a_change_to_a_finished_run_is_noticed(run, change, named):
    with pytest.raises(foveate.UserError, match=named):
        foveate.train(run.with_suffix(".yaml"), change)


@pytest.mark.parametrize("run", RUNS[:1], ids="-".join, indirect=True)
@pytest.mark.parametrize("damage", ["flipped", "cut short", "missing", "metadata"])
def test_its_damaged_checkpoint_is_refused_by_name(run, tmp_path, capsys, damage):
    (folder,) = (run / "checkpoints").iterdir()
    file = folder / (".metadata" if damage == "metadata" else "__0_0.distcp")
    content = file.read_bytes()
    if damage == "flipped":
        weight = max(load_file(run / "model/model.safetensors").values(), key=torch.numel)
        file.write_bytes(content.replace(weight.numpy().tobytes()[256:320], bytes(64)))
    elif damage == "missing":
        file.unlink()
    else:
        file.write_bytes(content[: len(content) // 2])
    assert main(["export", str(run), str(tmp_path / "out")]) == 2
    assert f"{folder} is damaged: {file.name}" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_its_checkpoint_exports_the_weights_that_the_release_exported(run, tmp_path):
    forms = {"model/model.safetensors": []}
    if (run / "adapter").exists():
        forms["adapter/adapter_model.safetensors"] = ["--adapter"]
    for file, flags in forms.items():
        assert main(["export", str(run), str((tmp_path / file).parent), *flags]) == 0
        now, then = load_file(tmp_path / file), load_file(run / file)
        torch.testing.assert_close(now, then, rtol=0, atol=1e-7)
    base = load_file(run.parent / "base/model.safetensors")
    trained = load_file(tmp_path / "model/model.safetensors")
    assert max((trained[name] - base[name]).abs().max() for name in base) > 1e-4


@pytest.mark.parametrize("run", RUNS[1:2], ids="-".join, indirect=True)
@pytest.mark.parametrize(
    ("released", "edited"),
    [
        (["device: auto"], ["device: cuda"]),
        (["dtype: auto"], ["dtype: bfloat16"]),
        (
            ["mask_truncated: false", "ignore_eos: false"],
            ["mask_truncated: true", "ignore_eos: true"],
        ),
    ],
    ids=["on GPUs", "in bfloat16", "refused now"],
)
def test_format_1_exports_in_float32_whatever_its_settings(run, tmp_path, released, edited):
    saved = (run / "config.yaml").read_text()
    for old, new in zip(released, edited, strict=True):
        assert old in saved
        saved = saved.replace(old, new)
    (run / "config.yaml").write_text(saved)
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    now, then = (load_file(x / "model.safetensors") for x in (tmp_path / "out", run / "model"))
    torch.testing.assert_close(now, then, rtol=0, atol=1e-7)


@pytest.mark.parametrize("run", RUNS[1:2], ids="-".join, indirect=True)
def test_a_later_checkpoint_exports_in_the_dtype_that_it_records(run, in_process, tmp_path):
    foveate.train(run.with_suffix(".yaml"), "train.steps=3", "model.dtype=bfloat16")
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    weights = load_file(tmp_path / "out/model.safetensors")
    assert {each.dtype for each in weights.values()} == {torch.bfloat16}


def test_its_report_holds_its_metrics_and_episodes(run):
    (run / "report.html").unlink()
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert '"step":2,' in page
    assert "Row 1?" in page and "data:image/" in page


def assert_resumes_as_the_release_would_have(run):
    before = stored_metrics(run)
    episodes = pq.read_table(run / "rollouts/episodes").to_pylist()
    metrics = foveate.train(run.with_suffix(".yaml"), "train.steps=4")
    assert metrics[:-2] == before
    continued = json.loads(run.with_name(f"{run.name}-continued.json").read_text())
    for row, expected in zip(metrics[-2:], continued, strict=True):
        assert expected["grad_norm"] > 0
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    now = pq.read_table(run / "rollouts/episodes").to_pylist()
    assert [row for row in now if row["step"] <= 2] == episodes
    assert {row["step"] for row in now} == {row["step"] for row in episodes} | {1, 2, 3, 4}


def test_it_resumes_as_the_release_would_have(run, in_process, caplog, capsys):
    assert_resumes_as_the_release_would_have(run)
    warnings = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert [text for text in warnings if not text.startswith("Steps ")] == []
    assert "state_dict" not in capsys.readouterr().out


@pytest.mark.ray
@pytest.mark.parametrize("run", RUNS[:1], ids="-".join, indirect=True)
def test_it_resumes_on_ray(run, cluster):
    assert_resumes_as_the_release_would_have(run)
