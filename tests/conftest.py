import gc
import os
import signal
import tempfile

import hypothesis
import pytest
import torch

import pretend_graphs

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")
# A run then has one core, here and in the processes that tests start, and so starts no workers by itself.
torch.set_num_threads(1)
os.environ["MKL_NUM_THREADS"] = "1"
# The record of what the user trusts. It is one for all tests, since some share their runs.
_STATE = tempfile.TemporaryDirectory(prefix="paceline-state-")
os.environ["XDG_STATE_HOME"] = _STATE.name
_PRINT = print
# A shell starts background jobs with Ctrl-C ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--rewrite", action="store_true", help="rewrite the snapshot of resolved configs")


def pytest_collection_finish():
    gc.freeze()  # or every collection would search all that has been imported


@pytest.fixture(autouse=True)
def seeded_and_elsewhere(request, tmp_path, monkeypatch):
    """Each test starts from one seed, in an empty folder. Scripts that it runs can import `toys`."""
    has_device = torch.cuda.is_available() or "PRETEND_DEVICE" in os.environ
    if request.node.get_closest_marker("gpu") and not has_device:
        pytest.skip("no CUDA device")
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.print", _PRINT)  # Ray leaves one of its own behind.
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests" / "support"), prepend=os.pathsep)


@pytest.fixture
def pretend_cuda_graphs(monkeypatch):
    """Captures on the CPU. It gives the list of graphs so far."""
    monkeypatch.setattr("paceline.runtime.cuda_graphs.is_cuda", lambda device: True)
    return pretend_graphs.install(monkeypatch)
