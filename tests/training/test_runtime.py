import pytest
import torch

import paceline
from paceline.training.runtime import precision


@pytest.fixture
def matmul():
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.parametrize("tf32", [True, False])
@pytest.mark.parametrize("before", ["none", "ieee", "tf32"])
def test_tf32_follows_the_setting_whatever_a_simulator_has_set(before, tf32, matmul):
    matmul.fp32_precision = before  # as mjlab's scripts do
    with precision("cuda", tf32):
        assert (matmul.fp32_precision == "tf32") == tf32
    assert matmul.fp32_precision == before


def test_code_that_reads_the_old_tf32_flag_works_during_a_run_and_after(matmul):
    with precision("cuda", True):
        assert matmul.allow_tf32
    assert not matmul.allow_tf32


@pytest.mark.parametrize("device", ["mps", "MPS:0", "xpu"])
def test_a_device_whose_random_state_would_be_lost_is_refused(device, tmp_path):
    with pytest.raises(paceline.UsageError, match=f"cpu or cuda, and not on {device}"):
        paceline.train("ppo", "CartPole-v1", device=device, out="run")
    assert not (tmp_path / "run").exists()
