import socket
import subprocess

import redis

from tests.support.waiting import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RedisServer:
    """A real server on loopback. It can be killed and started again on the same port and data."""

    def __init__(self, program, folder, options=(), password=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, password=password)
        self.process = None
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--dir", str(folder), "--save", "", *options]
        if password:
            self._command += ["--requirepass", password]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers, "Redis to start")

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "Redis exited"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
