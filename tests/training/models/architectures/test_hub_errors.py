"""The real hub client, against a server on loopback that answers as the Hub does."""

import http.server
import threading
import time

import pytest
from huggingface_hub import constants

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.models.architectures.hub import Preset


@pytest.fixture
def statuses(monkeypatch, tmp_path):
    """What the server answers for each file. Any other is missing."""
    answers = {"config.json": 200}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            status = answers.get(self.path.rpartition("/")[2], 404)
            self.send_response(status)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{"b" * 40}"', "Content-Length": "2"}
            if status == 404 and "mirror" not in self.path:
                headers["X-Error-Code"] = "EntryNotFound"
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"{}")

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client backs off for 23 s.
        yield answers
        server.shutdown()


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
def test_only_a_404_means_that_a_file_is_absent(statuses, status):
    statuses["tokenizer_config.json"] = status
    model = Preset("hf://me/cased")
    assert model.file("config.json").read_text() == "{}"
    assert model.file("tokenizer.json") is None
    with pytest.raises(BadInputError, match=rf"tokenizer_config\.json: .*{status}"):
        model.file("tokenizer_config.json")


def test_a_mirrors_plain_404_does_too(statuses):
    assert Preset("hf://mirror/cased").file("tokenizer_config.json") is None


def test_offline_the_cache_is_the_model_but_the_letter_case_is_not_guessed(statuses, monkeypatch):
    asked, not_asked = Preset("hf://me/cased"), Preset("hf://me/other")
    assert asked.file("tokenizer_config.json") is None
    assert not_asked.file("config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert asked.file("tokenizer_config.json") is None
    assert not_asked.file("metadata.json") is None
    with pytest.raises(BadInputError, match=r"tokenizer_config\.json"):
        not_asked.file("tokenizer_config.json")
