"""`etude eval` on an endpoint: transformers' real server, and a scripted one for hosts' faults."""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import etude
from etude.rollout import endpoint
from tests.servers import free_port, running

TASKS = [{"prompt": f"Task {i}", "answer": "yes"} for i in range(24)]
YES = {"choices": [{"message": {"role": "assistant", "content": "yes"}, "finish_reason": "stop"}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            status, message, headers = self.server.decide(request) or (200, "", {})
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"message": message}} if message else YES).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def score(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def run(decide, **model):
            server.decide, server.lock = decide, threading.Lock()
            model |= {"name": "hosted", "base_url": f"http://127.0.0.1:{server.server_port}/v1"}
            return etude.evaluate(model=model, env="qa", data=TASKS, quiet=True)

        yield run
        server.shutdown()


@pytest.mark.slow
def test_a_real_server_gives_the_score_of_the_same_model_at_home(tiny, tmp_path, cli):
    (tmp_path / "own.py").write_text(
        "def reward(reply):\n    return sum(map(ord, filter(str.isascii, reply)))\n"
    )
    (tmp_path / "a.csv").write_text("prompt\n" + "".join(f"Task {i}\n" for i in range(6)))
    command = [
        "eval",
        "own.py:reward",
        "env.data=a.csv",
        "rollout.max_tokens=3",
        f"model.name={tiny()}",
        "--json",
    ]
    url = f"http://127.0.0.1:{(port := free_port())}"
    serve = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        tiny(),
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    with running(*serve, "--dtype=float32", ready=f"{url}/health"):
        hosted = json.loads(cli(*command, f"model.base_url={url}/v1").stdout)
    assert hosted["reward"] == json.loads(cli(*command).stdout)["reward"] > 0
    said = cli(*command, f"model.base_url={url}/v1", "model.retries=0", status=2).stderr
    assert "cannot be reached" in said.splitlines()[-1]


def test_a_rate_limit_slows_the_evaluation_and_loses_nothing(score):
    free_at = [0.0]

    def one_at_a_time(request):
        if time.monotonic() < free_at[0]:
            return 429, "Slow down", {"retry-after-ms": "40"}
        free_at[0] = time.monotonic() + 0.03
        return None

    result = score(one_at_a_time, retries=3)
    assert (result["reward"], result["unscored"]) == (1, 0)


def test_parameters_that_a_host_does_not_take_are_changed_or_dropped(score, caplog):
    def fussy(request):
        if "max_tokens" in request:
            return 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.", {}
        assert request["max_completion_tokens"] == 128
        return (
            (400, "Unsupported value: 'temperature' does not support 0.", {})
            if "temperature" in request
            else None
        )

    assert score(fussy)["unscored"] == 0 and caplog.text.count("takes no temperature") == 1


def test_a_long_prompt_is_skipped_and_an_empty_account_stops_the_run(score, monkeypatch):
    def short(request):
        return (400, "context_length_exceeded", {}) if "Task 7" in str(request) else None

    assert score(short)["skipped"] == 1
    with pytest.raises(etude.InputError, match="its credit"):
        score(lambda _: (429, "insufficient_quota", {}))
    assert score(lambda request: "Task 23" in str(request) and (403, "No", {}))["errors"] == 1
    monkeypatch.setattr(endpoint, "LIMITED_SECONDS", 0)
    with pytest.raises(etude.RunError, match="failed after 2 tries"):
        score(
            lambda _: (429, "Slow down", {"Retry-After": "Thu, 01 Jan 1970 00:00:00 GMT"}),
            retries=1,
        )
