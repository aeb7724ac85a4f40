"""The example that pre-trains a decoder from raw text."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest
from make_text import make_text
from support import ROOT


def losses(folder, run, ranks, kill_at=None):
    """The loss of each step that a job took. With `kill_at`, all its processes are killed after that step."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", ROOT / "examples/pretrain.py"]
    command += ["--data", folder / "text", "--out", folder / run, "--length=64", "--global-batch-size=12"]
    env, found = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}, {}
    options = ["--steps=40", "--checkpoint-every=15"]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True, env=env) as job:
        for line in job.stdout:
            _, step, _, loss = line.split()
            found[int(step)] = float(loss)
            if int(step) == kill_at:
                for process in (launcher := psutil.Process(job.pid), *launcher.children(recursive=True)):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
    assert kill_at or job.returncode == 0
    return found


def test_a_killed_run_resumes_on_other_ranks_with_the_same_losses(tmp_path):
    make_text(tmp_path / "text")
    unbroken = losses(tmp_path, "unbroken", 1)
    killed = losses(tmp_path, "broken", 2, kill_at=17)
    resumed = losses(tmp_path, "broken", 3)
    assert min(resumed) in (16, 31)  # the kill may come late, but the last checkpoint leaves ten steps
    assert killed | resumed == pytest.approx(unbroken, abs=2e-3)
    assert unbroken[40] < 0.7 * unbroken[1]
