"""Whole runs on Ray."""

import pytest
import torch

from tests.runs.test_training import run
from tests.support.inputs import write_rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("colocate", ["auto", True])
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_on_every_gpu(checkpoint, tmp_path, engine, colocate):
    rows = write_rows(tmp_path, [1, 3, 0, 2] * torch.cuda.device_count())
    overrides = f"rollout.engine={engine}", f"cluster.colocate={colocate}", "train.steps=3"
    metrics = run(checkpoint("qwen2_5_vl"), tmp_path, rows, *overrides)
    assert max(row["parity/logprob_gap"] for row in metrics) < 0.1
