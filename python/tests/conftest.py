"""The real `coalescer serve`, which must be on the PATH."""

import json
import subprocess
import time

import pytest


class Service:
    def __init__(self, directory, settings=""):
        directory.mkdir()
        self.directory = directory
        (directory / "config.toml").write_text(settings)
        self.address = "127.0.0.1:0"
        self.start()

    def start(self):
        log = self.directory / "log"
        flags = ["--config", "config.toml", "--listen", self.address, "--http", "127.0.0.1:0"]
        with log.open("w") as out:
            command = ["coalescer", "serve", "--log-format", "json", *flags]
            self.process = subprocess.Popen(command, cwd=self.directory, stderr=out)
        while not (text := log.read_text()).endswith("\n") or '"serving"' not in text:
            assert self.process.poll() is None, text
            time.sleep(0.01)
        serving = next(line for line in text.splitlines() if '"serving"' in line)
        self.address = json.loads(serving)["fields"]["grpc"]

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def serve(tmp_path):
    services = []

    def start(settings=""):
        services.append(Service(tmp_path / f"service{len(services)}", settings))
        return services[-1]

    yield start
    for service in services:
        service.kill()
