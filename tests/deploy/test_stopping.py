"""The scripts of deploy/ on real Ray nodes, all on loopback."""

import contextlib
import json
import os
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest

from tests.deploy.files import DEPLOY, ROOT, environment, pods

STOP_JOBS = DEPLOY / "stop_jobs.py"
# Ray lets a second node join only where it also swaps loopback for the machine's own address.
SRUN = """#!/usr/bin/env python
import sys
from ray._private import ray_constants, services
from ray.scripts import scripts
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_: "127.0.0.1"
sys.argv = sys.argv[sys.argv.index("ray") :]
sys.argv += ["--object-store-memory=200000000", "--num-gpus=0", "--dashboard-agent-listen-port=0"]
scripts.main()
"""
SLOW_TO_SAVE = """
import pathlib, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
pathlib.Path(sys.argv[2], "began").touch()
signal.sigwait({signal.SIGTERM})
time.sleep(5)
pathlib.Path(sys.argv[2], "saved").touch()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, process, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.2)


@contextlib.contextmanager
def running(command, env):
    process = subprocess.Popen(command, env=env, cwd=ROOT)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


@pytest.fixture
def env(tmp_path):
    """With that file in its home, Ray's head asks no cloud metadata address who hosts it."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory() as short:  # for Ray's sockets
        yield {k: v for k, v in os.environ.items() if not k.startswith("RAY_AUTH")} | {
            "HOME": str(tmp_path),
            "PATH": os.pathsep.join(map(str, [tmp_path, Path(sys.executable).parent, os.defpath])),
            "RAY_TMPDIR": short,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }


@pytest.fixture
def slurm(env, tmp_path):
    """An allocation of two nodes, with the given script as its srun."""

    def allocate(srun, port):
        (tmp_path / "srun").write_text(srun)
        (tmp_path / "srun").chmod(0o755)
        job = {"SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "1", "SLURMD_NODENAME": "first"}
        ports = {"FOVEATE_RAY_PORT": str(port), "FOVEATE_DASHBOARD_PORT": str(free_port())}
        return env | job | ports  # another test's Ray may have the default ports

    return allocate


def test_a_slurm_job_ends_at_once_when_a_node_does_not_start(slurm):
    env = slurm("#!/bin/sh\nexit 1", free_port())
    command = [DEPLOY / "slurm.sh", "run.yaml"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "Ray did not start on 1 node(s)" in result.stderr


@pytest.mark.ray
@pytest.mark.wide
def test_slurms_warning_saves_the_run_and_ends_ray(checkpoint, slurm, tmp_path):
    port, run = free_port(), tmp_path / "run"
    env = slurm(SRUN, port)
    overrides = [f"model.name={checkpoint('smolvlm')}", f"output={run}", "data.eval=[]"]
    overrides += ["train={steps: 9999, prompts_per_step: 2, checkpoint_every: 9999}"]
    metrics = run / "metrics.jsonl"

    def status(**changes):
        command = ["ray", "health-check", f"--address=127.0.0.1:{port}"]
        return subprocess.run(command, env=env | changes, timeout=60).returncode

    with running([DEPLOY / "slurm.sh", "configs/quickstart.yaml", *overrides], env) as script:
        until(lambda: metrics.exists() and metrics.read_text(), script)
        started = psutil.Process(script.pid).children(recursive=True)
        assert sum(each.is_running() and each.name() == "raylet" for each in started) == 2
        assert runpy.run_path(str(STOP_JOBS))["hosts_actors"]()
        assert status(RAY_AUTH_MODE="token") == 0
        assert status(RAY_AUTH_MODE="disabled") != 0
        script.send_signal(signal.SIGUSR1)
        assert script.wait(90) == 1  # the driver's own status
    last = json.loads(metrics.read_text().splitlines()[-1])["step"]
    assert (run / "checkpoints" / f"step-{last:06}" / "checkpoint.json").exists()
    _, left = psutil.wait_procs(started, timeout=15)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.ray
@pytest.mark.wide
def test_the_hook_gives_foveates_jobs_time_to_save_and_leaves_others(env, tmp_path):
    env |= {k: v for k, v in environment(pods("rayjob")[0]).items() if isinstance(v, str)}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64}
    (tmp_path / "foveate").write_text(SLOW_TO_SAVE)
    port = free_port()
    head = ["ray", "start", "--head", "--block", f"--port={free_port()}", "--num-cpus=0"]
    head += [f"--dashboard-port={port}", "--object-store-memory=200000000"]
    head += [f"--dashboard-agent-listen-port={free_port()}"]  # another test's Ray has the default
    address = f"http://127.0.0.1:{port}"
    client = httpx.Client(base_url=address, headers={"Authorization": f"Bearer {'a' * 64}"})

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return client.get("/api/jobs/").is_success

    with running(head, env) as ray, client:
        until(answers, ray)
        trains = shlex.join(["python", str(tmp_path / "foveate"), "train", str(tmp_path)])
        for name, entrypoint in ("ours", trains), ("other", "sleep 60"):
            job = {"submission_id": name, "entrypoint": entrypoint}
            client.post("/api/jobs/", json=job, timeout=60).raise_for_status()
        until((tmp_path / "began").exists, ray)
        subprocess.run(["python", STOP_JOBS, address], env=env, check=True, timeout=60)
        assert (tmp_path / "saved").exists()
        jobs = {job["submission_id"]: job["status"] for job in client.get("/api/jobs/").json()}
        assert jobs == {"ours": "STOPPED", "other": "RUNNING"}
        client.post("/api/jobs/other/stop")


def test_without_a_head_the_hook_waits_for_the_nodes_own_learner(monkeypatch):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    main, everything = runpy.run_path(str(STOP_JOBS))["main"], psutil.process_iter
    with running(["bash", "-c", "exec -a ray::LearnerActor.save sleep 2"], None) as learner:
        until(lambda: psutil.Process(learner.pid).name() == "sleep", learner)
        # A pod sees only its own processes.
        monkeypatch.setattr(
            psutil, "process_iter", lambda a: (p for p in everything(a) if p.pid == learner.pid)
        )
        assert main(f"http://127.0.0.1:{free_port()}") == 0
        assert learner.poll() == 0
