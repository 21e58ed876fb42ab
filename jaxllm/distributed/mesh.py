"""Joins the other processes, if there are any, and lays out each replica's devices."""

import logging
import os

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.config import CLUSTER_FIELDS, EngineOptions
from jaxllm.distributed.cluster import Cluster, host_of, is_loopback
from jaxllm.errors import ConfigError
from jaxllm.layers.sharding import make_mesh

_log = logging.getLogger(__name__)
_TENSOR_AXES = ("tensor", "model", "tp")


def tensor_parallel_size(options: EngineOptions) -> int:
    return options.tensor_parallel_size if options.mesh is None else len(_rows_of_mesh(options)[0])


def choose_meshes(options: EngineOptions) -> list[Mesh]:
    """Returns a tensor-parallel mesh for each replica."""
    rows = _default_rows(options) if options.mesh is None else _rows_of_mesh(options)
    processes = {device.process_index for row in rows for device in row}
    if len(processes) > 1 and len(rows) > 1:
        raise ConfigError(
            f"{len(rows)} replicas cannot span processes; give each process an engine on its own "
            "devices, as with mesh.local_mesh, or shard one replica over all of them"
        )
    if 1 < len(processes) < jax.process_count():
        raise ConfigError(
            f"mesh has devices of {len(processes)} processes; it needs those of one, or of all "
            f"{jax.process_count()}"
        )
    return [make_mesh(row) for row in rows]


def join_processes(cluster: Cluster, options: EngineOptions) -> None:
    address, own_devices = cluster.address, None
    if cluster.rank_on_node is not None:  # JAX would give each of Slurm's tasks one GPU
        count = options.tensor_parallel_size // cluster.size
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        is_bound = visible is not None and len(visible.split(",")) == count
        first = 0 if is_bound else cluster.rank_on_node * count
        own_devices = range(first, first + count)
    _log.info("Process %d of %d is waiting for the others", cluster.rank, cluster.size)
    keeps_sigterm = jax.config.values["jax_enable_preemption_service"]
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(
            address,
            cluster.size,
            cluster.rank,
            own_devices,
            cluster_detection_method="deactivate" if address else "slurm",
            coordinator_bind_address=address if address and is_loopback(host_of(address)) else None,
        )
    except RuntimeError as error:
        is_asked = any(getattr(options, name) is not None for name in CLUSTER_FIELDS)
        if is_asked or isinstance(error, jax.errors.JaxRuntimeError):
            raise ConfigError(f"cannot join the other processes: {error}") from error
        _log.info("JAX has started already, so this task runs alone")
    finally:
        jax.config.update("jax_enable_preemption_service", keeps_sigterm)


def _default_rows(options: EngineOptions) -> list[list[jax.Device]]:
    """Returns each replica's devices, for a caller that gave no mesh."""
    size, count = options.tensor_parallel_size, options.data_parallel_size
    devices = jax.local_devices()
    processes, cluster = jax.process_count(), Cluster.of(options)
    if options.num_processes not in (None, 1, processes):
        raise ConfigError(f"num_processes={options.num_processes}, but JAX has {processes}")
    # Within a program that has joined its processes itself, a model is shared only if need be.
    is_shared = cluster or (size > len(devices) and options.num_processes is None)
    if processes > 1 and is_shared and size % processes == 0:
        each = [jax.local_devices(process)[: size // processes] for process in range(processes)]
        if len(row := [device for own in each for device in own]) < size:
            raise ConfigError(
                f"tensor_parallel_size={size} needs {size // processes} devices in each of "
                f"{processes} processes, but one has only {min(map(len, each))}"
            )
        return [row] * count
    if size * count > len(devices):
        replicas = f" for each of data_parallel_size={count} replicas" if count > 1 else ""
        raise ConfigError(
            f"tensor_parallel_size={size}{replicas}, but JAX sees only {len(devices)} "
            f"{devices[0].platform.upper()} device(s) in this process"
        )
    default = jax.config.values["jax_default_device"]
    first = devices.index(default) if default in devices else 0
    devices = devices[first:] + devices[:first]
    return [devices[start : start + size] for start in range(0, size * count, size)]


def _rows_of_mesh(options: EngineOptions) -> list[list[jax.Device]]:
    """Splits the caller's mesh into replicas: one axis is tensor parallel, the others data."""
    names, devices = options.mesh.axis_names, options.mesh.devices
    axis = next((names.index(name) for name in _TENSOR_AXES if name in names), -1)
    rows = np.moveaxis(devices, axis, -1).reshape(-1, devices.shape[axis])
    for name, size in zip(("data_parallel_size", "tensor_parallel_size"), rows.shape, strict=True):
        if getattr(options, name) not in (1, size):
            raise ConfigError(
                f"{name}={getattr(options, name)}, but the mesh makes it {size}, as the model is "
                f"sharded along its axis {names[axis]!r}"
            )
    return rows.tolist()
