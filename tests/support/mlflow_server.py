"""A real `mlflow server` on loopback, with its runs in SQLite."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request


class MlflowServer:
    def __init__(self):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.url, self._folder = f"http://127.0.0.1:{self.port}", tempfile.TemporaryDirectory()
        command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", "--workers=1"]
        quiet = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_LOGGING_LEVEL": "ERROR",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        self._process = subprocess.Popen(
            [*command, f"--port={self.port}", "--backend-store-uri=sqlite:///runs.db"],
            cwd=self._folder.name,
            env={**os.environ, **quiet},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        while self._process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health"):
                return
            time.sleep(0.2)
        raise RuntimeError("mlflow server has ended.")

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._folder.cleanup()

    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.url)

    def runs(self, experiment):
        """Returns an experiment's runs, oldest first."""
        client = self.client()
        return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])[::-1]

    def points(self, run, key):
        history = self.client().get_metric_history(run.info.run_id, key)
        return [(each.step, each.value) for each in sorted(history, key=lambda e: e.timestamp)]
