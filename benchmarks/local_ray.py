"""A real Ray cluster on this machine, in a network namespace that has only loopback.

By default, Ray looks up the route to a public DNS address, queries cloud metadata addresses and
sends usage statistics. The settings below disable that, and the namespace enforces it for any
version of Ray.
"""

import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from stainline.engine.common import optional_imports
from stainline.engine.common.errors import StainlineError

RAY_ADDRESS = "127.0.0.1:6379"

_OFFLINE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Otherwise the head node reports that statistics are off.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Selects the loopback address on any OS.
}
_RAY_CLI_SCRIPT = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_: "127.0.0.1"
main()
"""
"""The `ray` command, patched because the last setting above forbids a second node."""


class LocalRayCluster:
    """Starts nodes and commands in the namespace. Closing `stack` kills them."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._node_count = stack, 0
        home = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "ray_bootstrap_config.yaml").touch()  # Disables the cloud metadata queries.
        self._environment = (
            os.environ | _OFFLINE_ENVIRONMENT | {"HOME": str(home), "RAY_TMPDIR": str(home)}
        )
        self._environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        keep_alive_command = ["sh", "-c", "ip link set lo up && echo ready && exec cat"]
        holder = self._spawn_process(
            ["unshare", "--map-root-user", "--net", *keep_alive_command], {}
        )
        _wait_for_output(holder, "ready", "a private network, which needs Linux's user namespaces")
        self._nsenter_command = ["nsenter", f"--target={holder.pid}", "--user", "--net"]
        self._nsenter_command.append("--preserve-credentials")

    def start_python(self, *arguments: object, **environment: str) -> subprocess.Popen[str]:
        """Start Python in a new process group, with stderr merged into `stdout`."""
        return self._spawn_process(
            [*self._nsenter_command, sys.executable, *map(str, arguments)], environment
        )

    def add_node(self, core_count: int, **environment: str) -> subprocess.Popen[str]:
        """Start a node. The first one is the head node."""
        head = ["--head", "--port=6379", "--include-dashboard=false", "--no-monitor"]
        first_port = 20_000 + 1000 * self._node_count
        node = self.start_python(
            *("-u", "-c", _RAY_CLI_SCRIPT, "start", "--block", "--disable-usage-stats"),
            *([f"--address={RAY_ADDRESS}"] if self._node_count else head),
            *("--node-ip-address=127.0.0.1", f"--node-name=node{self._node_count}"),
            *(f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 999}"),
            *(f"--num-cpus={core_count}", "--num-gpus=0", f"--object-store-memory={10**8}"),
            **environment,
        )
        _wait_for_output(node, "Ray runtime started", "Ray")
        self._node_count += 1
        return node

    def _spawn_process(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**self._environment, **environment},
            start_new_session=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(kill_process_group, process)
        return process


@contextmanager
def open_local_cluster() -> Iterator[LocalRayCluster]:
    optional_imports.import_optional("ray")
    with ExitStack() as stack:
        yield LocalRayCluster(stack)


def kill_process_group(process: subprocess.Popen[str]) -> None:
    """Send SIGKILL to the process group, which simulates a node that loses power."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _wait_for_output(process: subprocess.Popen[str], marker: str, description: str) -> None:
    output = ""
    for line in process.stdout or ():
        if marker in line:
            return
        output += line
    raise StainlineError(f"cannot start {description}: {output.strip()}")
