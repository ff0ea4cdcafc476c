"""vLLM as an engine."""

import pytest

from tests import tiny
from tests.support.inputs import configure
from tests.support.rig import Rig
from tests.workers.test_contract import assert_trains_with_parity

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_rank")]


@pytest.mark.parametrize("family", tiny.NAMES)
def test_trains_on_vllm(checkpoint, family):
    pytest.importorskip("vllm")
    config = configure(checkpoint(family), "model.dtype=bfloat16", "learner.lr=3e-3")
    with Rig(config, "vllm", "cuda") as rig:
        assert_trains_with_parity(rig, 0.1)
