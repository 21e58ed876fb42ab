"""Joins the other processes, if there are any, and lays out each replica's devices."""

import logging
import os
from collections import Counter
from itertools import batched

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.config import CLUSTER_FIELDS, EngineOptions
from jaxllm.distributed.cluster import Cluster, host_of, is_loopback, sizes_in_words
from jaxllm.errors import ConfigError
from jaxllm.layers.sharding import make_mesh

_log = logging.getLogger(__name__)
_TENSOR_AXES = ("tensor", "model", "tp")


def tensor_parallel_size(options: EngineOptions) -> int:
    return options.tensor_parallel_size if options.mesh is None else len(_rows_of_mesh(options)[0])


def choose_meshes(options: EngineOptions) -> list[Mesh]:
    """Returns a tensor-parallel mesh for each stage of each replica.

    The last stage gets a replica's first devices, so that process 0 has the results at hand.
    """
    rows = _default_rows(options) if options.mesh is None else _rows_of_mesh(options)
    processes = {device.process_index for row in rows for device in row}
    replicas = list(batched(rows, options.pipeline_parallel_size))
    if len(processes) > 1 and len(replicas) > 1:
        raise ConfigError(
            f"{len(replicas)} replicas cannot span processes; give each process an engine on its "
            "own devices, as with mesh.local_mesh, or shard one replica over all of them"
        )
    if 1 < len(processes) < jax.process_count():
        raise ConfigError(
            f"mesh has devices of {len(processes)} processes; it needs those of one, or of all "
            f"{jax.process_count()}"
        )
    owners = [{device.process_index for device in row} for row in rows]
    num_stages = Counter(process for own in owners for process in own)
    if len(processes) > 1 and (len(set(num_stages.values())) > 1 or 0 not in owners[0]):
        raise ConfigError(
            "every process must have a part in equally many stages, and process 0 the first "
            f"devices; the stages would lie in the processes {[sorted(own) for own in owners]}"
        )
    return [make_mesh(row) for stages in replicas for row in reversed(stages)]


def join_processes(cluster: Cluster, options: EngineOptions) -> None:
    address, own_devices = cluster.address, None
    if cluster.rank_on_node is not None:  # JAX would give each of Slurm's tasks one GPU
        count = options.devices_per_replica // cluster.size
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
    """Returns each stage's devices, for a caller that gave no mesh."""
    width, count = options.tensor_parallel_size, options.data_parallel_size
    size = options.devices_per_replica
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
                f"{sizes_in_words(options)} needs {size // processes} devices in each of "
                f"{processes} processes, but one has only {min(map(len, each))}"
            )
        return list(map(list, batched(row * count, width)))
    if size * count > len(devices):
        replicas = f" for each of data_parallel_size={count} replicas" if count > 1 else ""
        raise ConfigError(
            f"{sizes_in_words(options)}{replicas}, but JAX sees only {len(devices)} "
            f"{devices[0].platform.upper()} device(s) in this process"
        )
    default = jax.config.values["jax_default_device"]
    first = devices.index(default) if default in devices else 0
    devices = devices[first:] + devices[:first]
    return list(map(list, batched(devices[: size * count], width)))


def _rows_of_mesh(options: EngineOptions) -> list[list[jax.Device]]:
    """One axis of the caller's mesh is tensor parallel. The others make stages and replicas."""
    names, devices = options.mesh.axis_names, options.mesh.devices
    axis = next((names.index(name) for name in _TENSOR_AXES if name in names), -1)
    rows = np.moveaxis(devices, axis, -1).reshape(-1, devices.shape[axis])
    if len(rows) % (stages := options.pipeline_parallel_size):
        raise ConfigError(
            f"pipeline_parallel_size={stages} must divide the {len(rows)} rows that the mesh has "
            f"beside its axis {names[axis]!r}"
        )
    sizes = {"data_parallel_size": len(rows) // stages, "tensor_parallel_size": rows.shape[1]}
    for name, size in sizes.items():
        if getattr(options, name) not in (1, size):
            raise ConfigError(
                f"{name}={getattr(options, name)}, but the mesh makes it {size}, as the model is "
                f"sharded along its axis {names[axis]!r}"
            )
    return rows.tolist()
