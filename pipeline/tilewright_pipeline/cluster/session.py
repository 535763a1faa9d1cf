"""Getting a Ray session: a private one on this machine, or a connection to a running cluster."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import secrets
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from tilewright.errors import TilewrightError

# Ray's defaults listen on every interface and call a statistics server. It reads some of these on import.
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
}
_INHERITED = (
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_REDIS_ADDRESS",
    "RAY_AUTH_TOKEN_PATH",
    "RAY_RUNTIME_ENV_HOOK",
)
IN_RAY_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"
REAL_HOME = "TILEWRIGHT_REAL_HOME"

# Ray's housekeeping runs on the cores that are being timed, so a private cluster does as little as it can.
QUIET = {
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "io_context_event_loop_lag_collection_interval_ms": -1,
    "raylet_report_resources_period_milliseconds": 2000,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
    "kill_idle_workers_interval_ms": 10_000,
    "debug_dump_period_milliseconds": 0,
    "memory_monitor_refresh_ms": 0,
    "local_fs_monitor_interval_ms": 10_000,
    "worker_niceness": 0,
}
# A raylet ends when its agent does, so something has to stand in for it.
_OUTWAIT_PARENT = (
    "import os, time; p = os.getppid(); any(time.sleep(0.5) or os.getppid() != p for _ in iter(int, 1))"
)


class ClusterError(TilewrightError):
    """A cluster that cannot be reached, or that cannot run the job."""


def private_environment(folder: Path) -> dict[str, str]:
    """The variables under which a Ray head stays on loopback and keeps its files in `folder`."""
    # A head asks the clouds' metadata services where it is, unless it finds this file in its home.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return LOOPBACK | {
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(folder),
        "HOME": str(folder),
        REAL_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }


@contextlib.contextmanager
def short_folder() -> Iterator[Path]:
    """A folder whose path leaves room for Ray's sockets, and which goes even if this process is killed."""
    folder = tempfile.mkdtemp(prefix="tw", dir=None if len(tempfile.gettempdir()) < 24 else "/tmp")
    sweep = ["sh", "-c", 'read -r line || sleep 2; rm -rf "$0"', folder]
    quiet = subprocess.DEVNULL
    sweeper = subprocess.Popen(
        sweep, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )
    try:
        yield Path(folder)
    finally:
        sweeper.communicate(b"yes\n")


@contextlib.contextmanager
def lean_nodes(*, logs: bool = False, runtime_envs: bool = False) -> Iterator[None]:
    """Nodes started in here have no dashboard, autoscaler or agents.

    Those take seconds to start, wake on the cores being timed, and can outlive a killed driver by a minute.
    """
    from ray._private import node, ray_constants, services, utils

    raylet: Any = sys.modules["ray._raylet"]
    start_raylet = node.Node.start_raylet
    python_for = services._build_python_executable_command_memory_profileable
    ports = {
        ray_constants.PROCESS_TYPE_DASHBOARD_AGENT: "METRICS_AGENT METRICS_EXPORT DASHBOARD_AGENT_LISTEN"
    }
    if not runtime_envs:
        ports[ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT] = "RUNTIME_ENV_AGENT"

    def without_agent_ports(self: Any, *args: Any) -> None:
        for name in " ".join(ports.values()).split():  # -1 stands for unused
            port_name = getattr(raylet, f"{name}_PORT_NAME")
            raylet.persist_port(self.get_session_dir_path(), self.node_id, port_name, -1)
        start_raylet(self, *args)

    def idle_for_agent(component: str, *args: Any) -> list[str]:
        idle = [sys.executable, "-S", "-c", _OUTWAIT_PARENT]
        return idle if component in ports else python_for(component, *args)

    skipped = ["start_api_server", "start_monitor"] + ([] if logs else ["start_log_monitor"])
    methods: dict[str, Any] = dict.fromkeys(skipped, lambda *_, **__: None)
    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # in case Ray was imported earlier
        mock.patch.object(utils, "get_dashboard_dependency_error", ImportError),
        mock.patch.object(services, python_for.__name__, idle_for_agent),
        mock.patch.multiple(node.Node, start_raylet=without_agent_ports, **methods),
    ):
        yield


@contextlib.contextmanager
def variables(values: dict[str, str | None]) -> Iterator[None]:
    """Set these, or unset those that are None. Changes that other threads make to others are kept."""

    def assign(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


@contextlib.contextmanager
def _failing(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises plain exceptions too
        raise ClusterError(f"{doing}: {error}") from error


def forget_token() -> None:
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def embedded(*, logs: bool = False) -> Iterator[None]:
    """A Ray cluster of this machine alone, on loopback, that ends with this block or this process."""
    from tilewright.target.cpu import host_cpu

    with short_folder() as folder:
        settings: dict[str, str | None] = {**dict.fromkeys(_INHERITED), **private_environment(folder)}
        home = settings.pop("HOME")
        with variables(settings):
            import ray

            forget_token()
            try:
                with variables({"HOME": home}), lean_nodes(logs=logs), _failing("cannot start Ray"):
                    ray.init(
                        address="local",
                        num_cpus=host_cpu().threads,
                        resources={"TPU": 0},
                        object_store_memory=256 << 20,
                        include_dashboard=False,
                        log_to_driver=logs,
                        logging_level=logging.ERROR,
                        _system_config=dict(QUIET),
                    )
                yield
            finally:
                ray.shutdown(wait_for_processes=True)
                forget_token()


@contextlib.contextmanager
def connected(address: str, modules: list[str]) -> Iterator[None]:
    """A connection to the cluster at `address`, whose workers can import the files and folders `modules`."""
    with variables({"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}):
        import ray

    # A submitted job brought its modules along, and Ray refuses a second list.
    runtime_env: dict[str, Any] = {"py_modules": modules} if modules and IN_RAY_JOB not in os.environ else {}
    try:
        with _failing(f"cannot join the Ray cluster at {address}"):
            ray.init(address=address, runtime_env=runtime_env or None, logging_level=logging.ERROR)
        yield
    finally:
        ray.shutdown()


def check_address(address: str | None) -> None:
    """Refuse at once what Ray would retry for minutes."""
    if address is None or address == "auto" or _has_session():
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal()):
        raise ClusterError(
            f"--address is 'auto' or the head's HOST:PORT, not {address}; the dashboard's URL is for `submit`"
        )
    with _failing(f"cannot reach a Ray cluster at {address}"):
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


def _has_session() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def is_private(address: str | None) -> bool:
    return address is None and IN_RAY_JOB not in os.environ and not _has_session()


def session(
    address: str | None, modules: list[str], private: bool
) -> contextlib.AbstractContextManager[None]:
    """A private cluster, or the caller's own Ray session if there is one, or the cluster at `address`."""
    if private:
        return embedded(logs=bool(modules))
    return contextlib.nullcontext() if _has_session() else connected(address or "auto", modules)


def check_lasting(store: str) -> None:
    """Refuse a store in a Ray session's folder, which is where a submitted job's relative paths lead."""
    if re.search(r"/session_(latest|[^/]+/runtime_resources)/", f"{store}/"):
        raise ClusterError(
            f"the store {store} lies in Ray's temporary folder, and would vanish with it: give --store an "
            "s3:// URI, or an absolute path on a disk that lasts"
        )
