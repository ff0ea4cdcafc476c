"""The attention kernel, against every row on its own."""

import pytest
import torch

from foveate.workers.learners import attention
from foveate.workers.learners.attention import Layout
from tests.workers.test_attention import PACKS, assert_equals_plain_rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("heads", "size"), [(8, 64), (2, 128), (1, 256)])
@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)], ids=str
)
@pytest.mark.parametrize("attend", [attention.in_tiles, attention.by_kernel])
def test_on_a_gpu(attend, dtype, bound, heads, size):
    for pack in PACKS:
        for window in None, 16, 100:
            assert_equals_plain_rows(attend, pack, window, heads, size, dtype, "cuda", bound)


@pytest.mark.parametrize("window", [None, 512])
def test_the_kernel_serves_a_long_pack_in_little_memory(window):
    layout = Layout([(2000, [500] * 8)] * 20)
    tokens = sum(layout.sizes)
    q, k, v = (
        torch.randn(1, n, tokens, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for n in (4, 1, 1)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output, _ = attention.shared_prompt_attention(
        None, q, k, v, None, pack_layout=layout, sliding_window=window
    )
    output.sum().backward()
    assert not any(tile._masks for tile in layout.tiles)
    assert q.grad.isfinite().all()
    assert torch.cuda.max_memory_allocated() - before < 20 * q.nbytes < tokens**2 / 10
