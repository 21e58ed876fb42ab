"""Finds this process's rank and the world size, from the options or Slurm's variables.

JAX tells them only once the processes have joined. We need them before that, to decide whether
to join at all, and in the server's process, which never starts JAX.
"""

import ipaddress
import os
from dataclasses import dataclass

from jaxllm.config import CLUSTER_FIELDS, EngineOptions
from jaxllm.errors import ConfigError

_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")


@dataclass(frozen=True)
class Cluster:
    size: int
    rank: int
    address: str | None  # None: JAX derives it from Slurm's variables
    rank_on_node: int | None = None  # under Slurm

    @classmethod
    def of(cls, options: EngineOptions) -> "Cluster | None":
        """Returns `None` for a process that runs alone. Without cluster options, Slurm's tasks
        share a model only if their number divides that of a replica's devices."""
        size, rank, address = options.num_processes, options.process_id, options.coordinator_address
        is_asked = any(getattr(options, name) is not None for name in CLUSTER_FIELDS)
        shards, rank_on_node = options.devices_per_replica, None
        if size == 1:
            return None
        if all(name in os.environ for name in _SLURM):
            tasks, task, rank_on_node = map(_integer, _SLURM[2:])
            if not is_asked and (tasks < 2 or shards % tasks):
                return None
            size, rank = size or tasks, task if rank is None else rank
        elif not is_asked:
            return None
        elif size is None or rank is None or address is None:
            missing = [name for name in CLUSTER_FIELDS if getattr(options, name) is None]
            raise ConfigError(f"several processes need {' and '.join(missing)} too")
        if rank >= size:
            raise ConfigError(f"process_id={rank} must be below num_processes={size}")
        if options.mesh is None and shards % size:
            raise ConfigError(
                f"{sizes_in_words(options)} counts the devices of all processes, so it must "
                f"be a multiple of num_processes={size}"
            )
        return cls(size, rank, address, rank_on_node) if size > 1 else None


def sizes_in_words(options: EngineOptions) -> str:
    """Names the arguments that give `devices_per_replica`."""
    text = f"tensor_parallel_size={options.tensor_parallel_size}"
    if options.pipeline_parallel_size > 1:
        text += f" times pipeline_parallel_size={options.pipeline_parallel_size}"
    return text


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _integer(variable: str) -> int:
    if not os.environ[variable].isdecimal():
        raise ConfigError(f"{variable} must be a whole number, not {os.environ[variable]!r}")
    return int(os.environ[variable])
