"""The order of `record`'s calls into CUDA, which are mocked. `device/test_graphs.py` has real captures."""

import contextlib
import gc
from unittest import mock

import pytest
import torch

from paceline import cuda_graphs


@pytest.fixture
def calls(monkeypatch):
    calls = []

    @contextlib.contextmanager
    def graph(cuda_graph, stream=None, capture_error_mode="global"):
        calls.append(f"begin on {stream}")
        try:
            yield
        finally:
            calls.append("end")

    cuda = mock.MagicMock(graph=graph, Stream=lambda device: f"a stream of {device}")
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: calls.append("clear"), raising=False)
    monkeypatch.setattr(gc, "collect", lambda: calls.append("collect"))
    return calls


@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_has_its_own_stream_and_workspace_and_no_garbage_collection(fails, calls):
    def function():
        calls.append(f"gc is {'on' if gc.isenabled() else 'off'}")
        if fails:
            raise RuntimeError

    with pytest.raises(RuntimeError) if fails else contextlib.nullcontext():
        cuda_graphs.record(function, torch.device("cuda:1"))
    assert calls == ["collect", "clear", "begin on a stream of cuda:1", "gc is off", "end", "clear"]
    assert gc.isenabled()
