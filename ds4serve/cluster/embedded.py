"""A private Ray cluster on this machine, which lives as long as a `with` block."""

import logging
import re
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatus

from ds4serve.cluster.loopback import skip_unused_processes
from ds4serve.cluster.replica import QUIET_LOGS, replicas
from ds4serve.errors import UserError
from ds4serve.settings import Settings

APPLICATION = "ds4serve"
OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray accepts; tokens don't pass through it
MAX_TEMP_PATH_LENGTH = 24  # Ray's Unix sockets lie some 80 characters deeper, and their paths end at 107

_OUR_ERROR = re.compile(r"ds4serve\.errors\.\w+: (.+)")


class EmbeddedRay:
    def __init__(self, folder: Path, daemons: list[psutil.Process]) -> None:
        self._logs = folder / "session_latest" / "logs"
        self._daemons = daemons
        self.crashed = False  # then the logs are kept

    def deploy(self, path: Path, settings: Settings) -> DeploymentHandle[Any]:
        """Starts a replica, without waiting for it to load."""
        on_gpu = settings.device in ("auto", "cuda") and ray.cluster_resources().get("GPU", 0) >= 1
        serve.start(proxy_location="Disabled", logging_config=QUIET_LOGS)
        target = serve.RunTarget(replicas(path, settings, int(on_gpu)), name=APPLICATION, route_prefix=None)
        return serve.run_many([target], wait_for_applications_running=False)[0]

    def check_daemons(self) -> None:
        for daemon in self._daemons:
            if not _is_alive(daemon):
                raise self._crash(f"Ray's process {daemon.pid} has died")

    def check_start(self) -> None:
        """Raises what stopped the first replica from starting, if anything has. Blocks briefly."""
        application = serve.status().applications[APPLICATION]
        if application.status != ApplicationStatus.DEPLOY_FAILED:
            return
        message = "\n".join([application.message, *(each.message for each in application.deployments.values())])
        if ours := _OUR_ERROR.findall(message):
            raise UserError(ours[-1])
        raise self._crash(f"the replica failed to start: {message.strip().splitlines()[-1]}")

    def _crash(self, what: str) -> UserError:
        self.crashed = True
        return UserError(f"{what} (logs are in {self._logs})")


@contextmanager
def embedded_ray() -> Iterator[EmbeddedRay]:
    """Needs `configure_embedded_ray` first. Leaves no process behind, however the block ends."""
    temp = tempfile.gettempdir()
    folder = Path(tempfile.mkdtemp(prefix="ds4-", dir=temp if len(temp) <= MAX_TEMP_PATH_LENGTH else "/tmp"))
    ray_folder = folder / "ray"  # Ray opens its folder to all users, but the one around it stays private
    this = psutil.Process()
    others = set(this.children(recursive=True))
    cluster = None
    try:
        _start_ray(ray_folder)
        cluster = EmbeddedRay(ray_folder, [child for child in this.children() if child not in others])
        yield cluster
    finally:
        # Listed first, as the workers of a stopped Ray are no longer our descendants.
        processes = [child for child in this.children(recursive=True) if child not in others]
        try:
            ray.shutdown()
        finally:
            _kill(processes)
            if cluster is None or not cluster.crashed:
                shutil.rmtree(folder, ignore_errors=True)


def _start_ray(folder: Path) -> None:
    skip_unused_processes()
    # Ray's processes inherit the mask, so a SIGTERM to the whole process group drains too. Ray does the same for
    # SIGINT, and replaces our handler of SIGTERM.
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        ray.init(
            address="local",
            num_cpus=1,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
        )
    finally:
        signal.signal(signal.SIGTERM, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    # A replica may take a while to give back a pinned model.
    for _ in range(600):
        if not (processes := [process for process in processes if _is_alive(process)]):
            return
        psutil.wait_procs(processes, timeout=0.05)
