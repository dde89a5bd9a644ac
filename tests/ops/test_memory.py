import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast import ops
from minbert_fast.ops import memory

LIKE, BLOCK = torch.empty(0, dtype=torch.uint8), memory._SMALLEST


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    monkeypatch.setattr(memory, "_segments", [])
    monkeypatch.setattr(memory, "_SEGMENT", 16 * BLOCK)


def take(size):
    return memory.empty(LIKE, [size])


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(BLOCK, 5 * BLOCK)), max_size=40))
def test_live_tensors_never_overlap(requests):
    live = {}
    for slot, size in requests:
        live[slot] = take(size).fill_(slot)
    assert all((each == slot).all() and each.data_ptr() % 64 == 0 for slot, each in live.items())


def test_freed_neighbours_join():
    blocks = [take(4 * BLOCK) for _ in range(4)]
    start = blocks[0].data_ptr()
    for index in (0, 2, 1, 3):
        blocks[index] = None
    assert take(16 * BLOCK).data_ptr() == start


def test_a_view_keeps_its_block():
    view = take(BLOCK).fill_(1)[5:].numpy()
    take(BLOCK).fill_(2)
    assert (view == 1).all()


def test_ever_larger_requests_leave_one_segment():
    for blocks in (17, 18, 19):
        take(blocks * BLOCK)
    assert len(memory._segments) == 1


def test_an_output_is_an_ordinary_tensor():
    x = torch.randn(300, 512, requires_grad=True)
    out = ops.bias_gelu(x, torch.zeros(512)).mul_(2)
    out.sum().backward()
    assert memory._segments and x.grad.any()
    torch.save(out := out.detach(), file := io.BytesIO())
    assert len(file.getvalue()) < 1.1 * out.nbytes
    for same in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(out), out.share_memory_()):
        torch.testing.assert_close(same, 2 * torch.nn.functional.gelu(x))
