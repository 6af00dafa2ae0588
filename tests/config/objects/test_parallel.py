import os
import subprocess
from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch
from support import output_of
from support.processes import started

import paceline
from paceline.cli.main import main
from paceline.config import schema
from paceline.config.files import load
from paceline.config.objects.parallel import Launch
from paceline.config.objects.plans import seeded

# The last batch of an epoch holds one sample, so a rank is left with none.
OVERRIDES = "plan={epochs: 2, batch_size: 33}", "run.microbatch_size=8", "clip_norm=1"
TRAIN = "-m", "paceline", "train", "job.yaml", "--dir", "ranks", *OVERRIDES
ONLY_LOOPBACK = "unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


def assert_matches_one_process(train, project, **tolerance):
    alone = train(*OVERRIDES)
    model = seeded(schema.read(load(project / "job.yaml")).model, 1)
    paceline.load("ranks", {"model": model})
    torch.testing.assert_close(dict(model.state_dict()), dict(alone.state["model"]), **tolerance)
    for ours, theirs in zip(paceline.Control("ranks").metrics(), alone.rows, strict=True):
        assert ours == pytest.approx(theirs, abs=tolerance.get("atol", 1e-5))


def test_fsdp_under_srun_gives_the_result_of_one_process(train, project):
    arguments = "run.device=cpu", "parallel=fsdp", "--rendezvous", f"file://{project}/meet"

    def task(rank):
        os.chdir(project)
        os.environ.update(SLURM_PROCID=str(rank), SLURM_NTASKS="2", GLOO_SOCKET_IFNAME="lo")
        with redirect_stdout(StringIO()) as out:
            main([*TRAIN[2:], *arguments])
        return out.getvalue()

    with started(lambda: task(0)) as one, started(lambda: task(1)) as other:
        first, second = one.result(), other.result()
    assert "ranks is finished at step 8" in first
    assert second == ""
    assert_matches_one_process(train, project)


def test_ddp_under_torchrun_gives_the_result_of_one_process(train, project):
    # torchrun's rendezvous listens on every interface, so it gets a network of its own.
    try:
        subprocess.run([*ONLY_LOOPBACK, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("a private network needs `unshare -rn` and `ip`")
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    output_of(*torchrun, "--master-port=29500", *TRAIN, "run.device=cpu", before=ONLY_LOOPBACK)
    assert_matches_one_process(train, project)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_rank_on_cuda_gives_the_result_of_one_process(train, project, parallel):
    env = "env", "RANK=0", "WORLD_SIZE=1", "NCCL_SOCKET_IFNAME=lo"
    output_of(*TRAIN, f"parallel={parallel}", "--rendezvous", f"file://{project}/meet", before=env)
    assert_matches_one_process(train, project, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("environment", "launch"),
    [
        ({}, Launch()),
        ({"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}, Launch(5, 8, 1, "env://")),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, Launch()),
        (
            {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "SLURM_LOCALID": "1", "MASTER_ADDR": "a"},
            Launch(3, 4, 1, "env://"),
        ),
    ],
)
def test_a_process_finds_its_rank_in_the_environment(monkeypatch, environment, launch):
    monkeypatch.setattr("os.environ", environment)
    assert Launch.from_environment(None) == launch
