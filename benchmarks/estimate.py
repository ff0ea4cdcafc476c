"""`foveate check`'s memory estimate against the peak of a real run on the CPU."""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from foveate.config_file import load_config
from foveate.orchestrator.commands.check.command import Check
from foveate.orchestrator.console import Console
from foveate.orchestrator.sizing import hardware

QUICKSTART = Path(__file__).parents[1] / "configs" / "quickstart.yaml"
DEFAULTS = ["algorithm.minibatches=1", "rollout.top_k=null"]  # as in most runs
RUNS = {
    "SmolVLM-256M": ["data.train={path: 'builtin:count', limit: 12}"],
    "SmolLM2-135M": [
        "model={name: HuggingFaceTB/SmolLM2-135M-Instruct}",
        "data.train={path: 'builtin:words', limit: 12}",
        "rewards=cer",
        "rollout={group_size: 4, max_new_tokens: 8}",
    ],
}


def peaks(overrides: list[str]) -> Counter[str]:
    """By process title, the resident peak; as `all`, the peak of the summed proportional sizes."""
    command = [sys.executable, "-m", "foveate", "train", str(QUICKSTART), *overrides]
    driver, found = psutil.Popen(command, stdout=subprocess.DEVNULL), Counter[str]()
    while driver.poll() is None:
        total = 0
        for process in [driver, *driver.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, IndexError):
                memory, title = process.memory_full_info(), process.cmdline()[0].split(".")[0]
                found[title], total = max(found[title], memory.rss), total + memory.pss
        found["all"] = max(found["all"], total)
        time.sleep(2)
    assert driver.returncode == 0
    return found


def main() -> None:
    print("| Model | Of | Estimate, GB | Measured, GB | Error |\n|---|---|---|---|---|")
    for name, own in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            overrides = [*DEFAULTS, *own, "data.eval=[]", "train.steps=2", f"output={folder}"]
            config = load_config(QUICKSTART, overrides)
            with contextlib.redirect_stdout(io.StringIO()):
                check = Check(config, hardware.find(config, None, None, None), Console())
                check.run()
            sizing, measured = check.sizing, peaks(overrides)
        for part, estimate, peak in (
            ("The learner", sizing.learner.host, measured["ray::LearnerActor"]),
            ("The engine", sizing.engine.host, measured["ray::RolloutActor"]),
            ("All processes", sizing.host, measured["all"]),
        ):
            sizes = f"{estimate / 2**30:.1f} | {peak / 2**30:.1f}"
            print(f"| {name} | {part} | {sizes} | {estimate / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
