"""A real `foveate train` in a process of its own, with faults that strike on its events."""

import contextlib
import json
import os
import re
import shutil
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
import pyarrow.parquet as pq
import yaml

from tests.support.hosts import HEAD
from tests.support.inputs import write_rows

PROMPTS = 4
RECOVERIES = {}  # seconds, by fault
_LONGEST_RUN_S = 900


@dataclass
class Fault:
    """At the first event of this kind, from `step` on, in an actor whose name begins with `who`.

    An event of a write counts as one of the step after its checkpoint, however far training has
    got. The event's thread is held until `when(trial)` is true, and only then does it strike.
    """

    name: str
    step: int
    kind: str
    who: str
    strike: Callable
    when: Callable = lambda trial: True
    at: float | None = None
    struck_in: int = 0
    has_struck: bool = False


def signalling(number, victim=None):
    """The process of the event, or the newest one of the actor `victim`."""
    return lambda trial, event: os.kill(trial.pids[victim] if victim else event.pid, number)


kill, freeze = signalling(signal.SIGKILL), signalling(signal.SIGSTOP)


def once_saved(step):
    """The checkpoint of `step` is whole."""
    return lambda trial: (trial.output / f"checkpoints/step-{step:06}/checkpoint.json").exists()


def after_step(step):
    """That step is done. If a save is then due, the run waits for the write that is held."""
    return lambda trial: trial.step > step


def wait_until(condition, timeout_s, what):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, what
        time.sleep(0.1)


class Trial:
    """With `paced`, a step waits for the engines that are being replaced. Tiny steps would
    otherwise end the run before one is back."""

    def __init__(self, folder, model, *overrides, steps=6, host=None, paced=True):
        self.folder, self.output, self.steps = folder, folder / "run", steps
        self.overrides, self.host, self.paced = overrides, host, paced
        folder.mkdir(exist_ok=True)
        for name in "events.py", "family.py":
            shutil.copy(Path(__file__).with_name(name), folder)
        write_rows(folder, [1, 2, 0, 1] * steps)
        config = {
            "model": {"name": model, "family": "family.py:Announcing"},
            "data": {"train": "train.jsonl", "max_prompt_tokens": 1024},
            "rewards": "events.py:Spread",
            "rollout": {"group_size": 3, "max_new_tokens": 6},
            "learner": {"lr": 1e-3},
            "train": {"steps": steps, "prompts_per_step": PROMPTS, "checkpoint_every": 2},
            "cluster": {"heartbeat_s": 20},
            "output": str(self.output),
        }
        (folder / "run.yaml").write_text(yaml.safe_dump(config))
        self.pids, self.events, self._lock = {}, [], threading.Lock()

    @property
    def command(self):
        train = [sys.executable, "-m", "foveate", "train", str(self.folder / "run.yaml")]
        return [*(self.host.inside if self.host else []), *train, *self.overrides]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def metrics(self):
        file = self.output / "metrics.jsonl"
        return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []

    @property
    def step(self):
        """The one under way."""
        return max((row["step"] for row in self.metrics), default=0) + 1

    @property
    def engines_away(self):
        dropped = re.findall(r"Replacing (.*)\.", self.log)
        return sum(len(names.split()) for names in dropped) - self.log.count(" is back, and")

    @property
    def weights(self):
        return (self.output / "model" / "model.safetensors").read_bytes()

    def run(self, *faults, status=0, watch=None, cut_off=None):
        """Asserts the exit status, that each fault struck, and that no process is left.

        `cut_off` is the address of a host that the driver can no longer reach.
        """
        self._faults, self._watch, self._errors = faults, watch, []
        with self._listening() as address, (self.folder / "log").open("w") as log:
            on_transformers = not any(word.startswith("rollout.engine=") for word in self.overrides)
            settings = {"socket": address, "small_buckets": on_transformers}
            (self.folder / "chaos.json").write_text(json.dumps(settings))
            variables = dict(os.environ)
            if self.host:
                variables = self.host.variables | {"RAY_ADDRESS": f"{HEAD}:6379"}
            self.driver = subprocess.Popen(
                self.command,
                env=variables | {"OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                self._await_the_end()
                assert not self._errors, self._errors
                assert self.driver.returncode == status
                assert [fault.name for fault in faults if not fault.has_struck] == []
                self._await_no_processes(cut_off)
            finally:
                print(self.log, *((p.pid, p.name()) for p in self.processes()))
                for process in self.processes():
                    with contextlib.suppress(psutil.Error):
                        process.kill()
        return self

    def assert_whole(self, like=None):
        """Each step is recorded once, and each row was trained on once."""
        steps = list(range(1, self.steps + 1))
        assert [row["step"] for row in self.metrics if row["step"]] == steps
        columns = ["step", "split", "origin", "advantage"]
        kept = pq.read_table(self.output / "rollouts/episodes", columns=columns)
        kept = [row for row in kept.to_pylist() if row["split"] == "train"]
        assert sorted(row["step"] for row in kept) == sorted(steps * PROMPTS * 3)
        step_of = {row["origin"]: row["step"] for row in kept}
        assert len(step_of) == PROMPTS * self.steps
        # Each rank's last try. A group without advantages goes to no rank.
        trained = {(e.trained, e.who): e.rows for e in self.events if e.kind == "training"}
        assert {step for (step, _), rows in trained.items() if rows} == set(steps)
        assert all(step_of[row] == step for (step, _), rows in trained.items() for row in rows)
        received = {row for rows in trained.values() for row in rows}
        assert {row["origin"] for row in kept if row["advantage"]} <= received
        assert max(row.get("parity/logprob_gap", 0) for row in self.metrics) < 1e-4
        assert min(row.get("grad_norm", 1) for row in self.metrics) > 0
        if like:
            assert self.weights == like.weights
            for name in "reward/mean", "eval/reward":
                assert [r.get(name) for r in self.metrics] == [r.get(name) for r in like.metrics]

    @property
    def recovered(self):
        return sum(row.get("faults/recovered", 0) for row in self.metrics)

    def _await_the_end(self):
        timed, deadline = set(), time.monotonic() + _LONGEST_RUN_S
        while self.driver.poll() is None and not self._errors:
            assert time.monotonic() < deadline, "the run hangs"
            for fault in self._faults:
                if fault.has_struck and fault.name not in timed and self._is_past(fault):
                    RECOVERIES[fault.name] = time.monotonic() - fault.at
                    timed.add(fault.name)
            time.sleep(0.1)

    def _await_no_processes(self, cut_off):
        """Only Ray can end the actors of a host that is cut off, which can take 4 minutes."""
        unreachable = {event.pid for event in self.events if event.host == cut_off}
        wait_until(
            lambda: {process.pid for process in self.processes()} <= unreachable,
            60,
            "processes were left behind",
        )
        wait_until(lambda: not self.processes(), 300, "actors outlived a node that is cut off")

    def _is_past(self, fault):
        return self.step > fault.struck_in + 1 and not (self.paced and self.engines_away)

    def processes(self):
        known, left = {event.pid for event in self.events}, []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                ours = os.getsid(process.pid) == self.driver.pid or process.pid in known
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    left.append(process)
        return left

    def _hear(self, event):
        event.step = event.saved + 1 if hasattr(event, "saved") else self.step
        with self._lock:
            self.events.append(event)
            self.pids[event.who.partition(".")[0]] = event.pid
            waiting = next((fault for fault in self._faults if fault.at is None), None)
            here = waiting and event.kind == waiting.kind and event.who.startswith(waiting.who)
            if due := here and event.step >= waiting.step:
                waiting.at = time.monotonic()
        if due:
            wait_until(lambda: waiting.when(self), 200, f"{waiting.name}: its moment did not come")
            waiting.struck_in = max(event.step, self.step)  # training may have gone on
            waiting.at, waiting.has_struck = time.monotonic(), True
            waiting.strike(self, event)
        if self._watch:
            self._watch(self, event)
        if self.paced and event.kind == "scoring":
            wait_until(lambda: not self.engines_away, 200, "an engine did not come back")

    @contextlib.contextmanager
    def _listening(self):
        trial = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                try:
                    if line := self.rfile.readline():
                        trial._hear(SimpleNamespace(**json.loads(line)))
                except Exception as error:
                    trial._errors.append(error)

        with (
            tempfile.TemporaryDirectory(dir="/tmp") as folder,
            socketserver.ThreadingUnixStreamServer(f"{folder}/socket", Handler) as server,
        ):
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield server.server_address
            finally:
                server.shutdown()
