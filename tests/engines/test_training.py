"""Training stacks: autocast, checkpointing, threads, DataParallel, DDP and FSDP2."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lstm_ext import FusedLSTM, FusedLSTMCell
from tests.helpers import assert_same, loss_of, pair, randn, tensors_in, values_and_gradients


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", [FusedLSTM, FusedLSTMCell])
def test_autocast_equals_casting_by_hand(device, dtype, kind):
    if kind is FusedLSTMCell and device == "cpu":
        pytest.skip("a cell on the CPU keeps its dtype")
    module = kind(5, 6, device=device)
    leading = (1, 3) if kind is FusedLSTM else (3,)
    x = torch.randn(4, 3, 5, device=device)[slice(None) if kind is FusedLSTM else 0]
    hx = [torch.randn(*leading, 6, device=device) for _ in "hc"]
    with torch.autocast(device, dtype):
        outputs = tensors_in(module(x, hx))
    gradients = torch.autograd.grad(loss_of(outputs), list(module.parameters()))
    expected = values_and_gradients(
        copy.deepcopy(module).to(dtype), x.to(dtype), [t.to(dtype) for t in hx]
    )
    torch.testing.assert_close(
        (outputs, gradients), (expected[0], [g.float() for g in expected[1]]), rtol=0, atol=0
    )


@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_a_cpu_cell_stocks_dtype(x_dtype, state_dtype):
    ours, theirs = pair(5, 6, kind=nn.LSTMCell, dtype=torch.float32)
    x, hx = torch.randn(3, 5, dtype=x_dtype), tuple(torch.randn(2, 3, 6, dtype=state_dtype))
    with torch.autocast("cpu"):
        torch.testing.assert_close(ours(x, hx), theirs(x, hx), atol=0.03, rtol=0)


def test_autocast_leaves_float64_alone(real_device):
    with torch.autocast(real_device, torch.bfloat16):
        assert_same(*pair(5, 6, device=real_device), randn(4, 3, 5, device=real_device))


def test_grad_scaler_skips_overflowing_steps_and_then_learns(device):
    lstm, x = FusedLSTM(5, 6, device=device), torch.randn(4, 3, 5, device=device)
    optimizer, scaler = (
        torch.optim.SGD(lstm.parameters(), 1.0),
        torch.amp.GradScaler(device, 2.0**24),
    )
    losses = []
    for _ in range(14):
        with torch.autocast(device, torch.float16):
            loss = (lstm(x)[0].float() - 0.5).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[1] == losses[0] and losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(real_device, reentrant):
    lstm = FusedLSTM(5, 6, 3, dropout=0.4, recurrent_dropout=0.4, device=real_device)
    x = randn(4, 3, 5, device=real_device, dtype=torch.float32)

    def gradients(call):
        torch.manual_seed(2)
        lstm.zero_grad()
        loss_of(call(lambda x: lstm(x)[0], x)).backward()
        return [weight.grad for weight in lstm.parameters()]

    checkpointed = gradients(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, gradients(lambda f, x: f(x)), rtol=0, atol=0)


def test_threads_share_one_module(device):
    lstm = FusedLSTM(5, 20, 2, device=device)
    inputs = [torch.randn(3 + index % 3, 1 + index, 5, device=device) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: values_and_gradients(lstm, x), inputs))
    torch.testing.assert_close(
        found, [values_and_gradients(lstm, x) for x in inputs], rtol=0, atol=0
    )


def test_a_data_parallel_replica(real_device):
    ours, theirs = pair(5, 6, 2, device=real_device)
    replica = ours._replicate_for_data_parallel()
    for name, weight in ours.named_parameters():
        setattr(replica, name, weight.clone())
    assert_same(ours, theirs, randn(4, 3, 5, device=real_device), call=replica)


def test_data_parallel(real_device):
    class Outputs(nn.Sequential):
        def forward(self, x):
            return self[0](x)[0]

    devices = [0, torch.cuda.device_count() - 1] if real_device == "cuda" else None
    if devices is None and torch.cuda.is_available():
        pytest.skip("DataParallel would move the module to the GPU")
    ours, theirs = map(Outputs, pair(5, 6, batch_first=True, device=real_device))
    assert_same(nn.DataParallel(ours, devices), theirs, randn(4, 3, 5, device=real_device))


@pytest.mark.sampled(0)
def test_ddp_and_fsdp2_on_two_processes():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *loopback, "-m", "tests.distributed_worker"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("agreed") == 4
