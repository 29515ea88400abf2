"""`ds4serve serve` as a user runs it, in a process group of its own."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 240


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    def __init__(self, folder, arguments):
        self._log = folder / "server.log"
        command = [sys.executable, "-m", "ds4serve", "serve", *map(str, arguments), "--port", "0"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        self._seen = {psutil.Process(self.process.pid)}

    @property
    def output(self):
        return self._log.read_text()

    def wait_until_ready(self):
        eventually(lambda: "curl" in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        self.url = re.search(r"Ready at (\S+)", self.output)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE_SECONDS)
        self.processes()

    def processes(self):
        """All that it has been seen to start and that still run, orphans too."""
        with suppress(psutil.NoSuchProcess):
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._seen if is_alive(process)]

    def replica(self):
        (replica,) = (process for process in self.processes() if "ServeReplica" in " ".join(process.cmdline()))
        return replica

    def status(self, route):
        """None once the server has stopped listening."""
        with suppress(httpx.TransportError):
            return httpx.get(self.url + route, timeout=PATIENCE_SECONDS).status_code
        return None

    def samples(self):
        text = httpx.get(f"{self.url}/metrics", timeout=PATIENCE_SECONDS).text
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, **labels):
        """None if the replica didn't report it."""
        matches = (s for s in self.samples() if s.name == f"ds4serve_{name}" and labels.items() <= s.labels.items())
        return next((sample.value for sample in matches), None)

    def complete(self, prompt, max_tokens, **options):
        extra = {"ignore_eos": True, "return_tokens_as_token_ids": True}
        return self.client.completions.create(
            model="any", prompt=prompt, max_tokens=max_tokens, extra_body=extra, **options
        )

    def signal(self, number):
        """To the whole group, as a terminal or a service manager sends it."""
        self.processes()
        os.killpg(self.process.pid, number)

    def wait(self):
        return self.process.wait(PATIENCE_SECONDS)

    def end(self):
        self.processes()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        for process in self.processes():
            process.send_signal(signal.SIGKILL)
        self.process.wait()


@contextmanager
def launched(folder, *arguments):
    server = Server(folder, arguments)
    try:
        yield server
    finally:
        server.end()


@contextmanager
def serving(folder, *arguments):
    with launched(folder, *arguments) as server:
        server.wait_until_ready()
        with server.client:
            yield server
