"""Real processes on loopback that share a model."""

import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def cluster_flags(rank, port):
    return [f"--coordinator-address=127.0.0.1:{port}", "--num-processes=2", f"--process-id={rank}"]


def slurm_variables(rank, port):
    """JAX takes the coordinator's port from the job's id, unless it is given one."""
    task = {"SLURM_NTASKS": "2", "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}
    address = {
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    return {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "127.0.0.1"} | task | address


@contextmanager
def running(*command, env=None):
    """The process has `output()`, which gives what it has written so far."""
    with tempfile.NamedTemporaryFile("w+") as log:
        options = {"cwd": ROOT, "env": os.environ | (env or {}), "stdout": log, "stderr": log}
        process = subprocess.Popen([*map(str, command)], **options)
        process.output = Path(log.name).read_text
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            print(process.output())
