"""A real `vllm-router` process on loopback, with the flags that the manual gives."""

import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import KEY, ROOT, Server, read
from tests.support.waiting import eventually


def manuals_flags():
    page = (ROOT / "docs/fleets.md").read_text().replace("\\\n", "")
    return shlex.split(re.search(r"^vllm-router (.*)", page, re.M)[1].replace("$KEY", KEY))


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


@contextmanager
def routing(servers):
    port, metrics_port = free_ports(2)
    flags = manuals_flags()
    flags = flags[: flags.index("--worker-urls") + 1] + [f"http://{s.address}" for s in servers]
    flags += "--host=127.0.0.1", f"--port={port}"
    flags += "--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"
    with tempfile.NamedTemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "vllm_router.launch_router", *flags],
            stdout=log,
            stderr=log,
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
        )
        try:
            yield Router(process, Path(log.name), port, metrics_port)
        finally:
            process.kill()
            process.wait()
            print(Path(log.name).read_text())


class Router(Server):
    """Takes the calls that a server takes."""

    def __init__(self, process, log, port, metrics_port):
        self.process, self._log, self.port = process, log, port
        self.address, self._metrics_port = f"127.0.0.1:{port}", metrics_port

        def is_ready():
            assert process.poll() is None, self.log
            with suppress(ConnectionError):
                return self.call("/readiness").status == 200

        eventually(is_ready, "the router to start")

    @property
    def headers(self):
        return super().headers | {"content-type": "application/json"}

    def num_blind_placements(self):
        """Counts the requests that it placed without knowing their tokens."""
        connection = HTTPConnection("127.0.0.1", self._metrics_port, timeout=300)
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(read(connection.getresponse()).text)
        connection.close()
        samples = (sample for family in families for sample in family.samples)
        return sum(sample.value for sample in samples if "missing_tokens" in sample.labels.values())
