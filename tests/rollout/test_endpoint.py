"""`etude eval` on an endpoint: transformers' real server, and a scripted one for hosts' faults."""

import asyncio
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import etude
from etude.core.engines import SamplingParams
from etude.core.formats import OutputFormat
from etude.rollout.policies import endpoint_client
from etude.rollout.policies.endpoint import Endpoint
from tests.servers import free_port, running

TASKS = [{"prompt": f"Task {i}", "answer": "yes"} for i in range(24)]
HELLO = [{"role": "user", "content": "Hello"}]
SOON = {"retry-after-ms": "5"}


def completion(content="yes", finish="stop", choice=None, **fields):
    message = {"role": "assistant", "content": content, **fields}
    return 200, {"choices": [{"message": message, "finish_reason": finish, **(choice or {})}]}, {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(request)
            self.server.headers.append(self.headers)
            status, body, headers = self.server.decide(request) or completion()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        body = {"error": {"message": body}} if isinstance(body, str) else body
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(endpoint_client, "LIMITED_PAUSE", 0.02)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.lock, server.requests, server.headers = threading.Lock(), [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def score(host):
    def run(decide, env="qa", data=TASKS, **model):
        host.decide = decide
        model |= {"name": "hosted", "base_url": host.url}
        return etude.evaluate(model=model, env=env, data=data, quiet=True)

    return run


@pytest.fixture
def ask(host):
    """One reply, or error, for each of several samplings in turn."""

    async def replies(samplings, key):
        endpoint, found = Endpoint("hosted", host.url, key, 1, 1, 10), []
        for sampling in samplings:
            try:
                found.append(await endpoint.chat([]).reply(HELLO, sampling, 0))
            except (etude.EtudeError, etude.ContextFull) as error:
                found.append(error)
        await endpoint.close()
        return found

    def run(decide, *samplings, key=None):
        host.decide = decide
        return asyncio.run(replies(samplings or [SamplingParams()], key))

    return run


@pytest.mark.slow
def test_a_real_server_gives_the_score_of_the_same_model_run_locally(tiny, tmp_path, cli):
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
    error = cli(*command, f"model.base_url={url}/v1", "model.retries=0", status=2).stderr
    assert "cannot be reached" in error.splitlines()[-1]


def test_top_k_is_refused_for_a_hosted_player_and_left_out_for_a_hosted_judge(host, tiny, tmp_path):
    class Judged(etude.Env):
        async def step(self, action):
            return etude.Step(reward=len(await self.ask("judge", action.text or "?")), done=True)

    host.decide = lambda _: None
    hosted = {"name": "hosted", "base_url": host.url}
    with pytest.raises(etude.InputError, match="top_k cannot be sent"):
        etude.evaluate(model=hosted, env="qa", data=TASKS, eval={"temperature": 1, "top_k": 3})
    run = etude.train(
        model={"name": tiny()},
        env=Judged,
        data=TASKS,
        policies={"judge": hosted},
        roles={"judge": "judge"},
        rollout={"top_p": 0.9, "max_tokens": 2, "tasks_per_step": 1, "group_size": 2},
        steps=1,
        out=tmp_path,
        quiet=True,
    )
    assert run.metrics[0]["reward"] == 3 and not any("top_k" in r for r in host.requests)


def test_a_rate_limit_slows_the_evaluation_and_loses_nothing(score):
    free_at = [0.0]

    def one_at_a_time(request):
        if time.monotonic() < free_at[0]:
            return 429, "Slow down", {"retry-after-ms": "40"}
        free_at[0] = time.monotonic() + 0.03
        return None

    result = score(one_at_a_time, data=TASKS[:12], retries=1)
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


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("temperature", "`temperature` is deprecated for this model."),
        ("temperature", "invalid temperature: only 1 is allowed for this model"),
        ("top_p", "topP is out of range"),
        ("stop", "stop_sequences: each must contain non-whitespace"),
        ("stop", {"error": {"message": "Not with a temperature.", "param": "stop"}}),
        ("seed", {"detail": [{"input": {"temperature": 0.5}, "loc": ["body", "seed"]}]}),
    ],
)
def test_only_the_parameter_that_an_error_names_is_dropped(ask, host, name, error):
    sampling = SamplingParams(9, 0.5, top_p=0.9, stop=("!",))
    replies = ask(lambda request: name in request and (400, error, {}), sampling, sampling)
    first, second, third = host.requests
    assert [reply.text for reply in replies] == ["yes", "yes"]
    assert first.keys() - second.keys() == {name} and second == third


def test_a_parameter_is_kept_if_dropping_it_did_not_help_or_its_value_is_another(ask, host):
    ask(
        lambda _: len(host.requests) < 3 and (400, "Please stop.", {}),
        *[SamplingParams(stop=("!",))] * 2,
    )
    assert ["stop" in request for request in host.requests] == [True, False, True]

    def never_greedy(request):
        return request.get("temperature") == 0 and (400, "temperature must be positive", {})

    ask(never_greedy, SamplingParams(temperature=0), SamplingParams(temperature=0.5))
    assert [request.get("temperature") for request in host.requests[3:]] == [0, None, 0.5]


def test_a_dropped_stop_or_token_limit_still_holds(ask):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}

    def bare(request):
        if names := request.keys() & {"stop", "max_tokens", "max_completion_tokens"}:
            return 422, f"No {min(names)}", {}
        status, body, headers = completion("<a>1</a> and on", tool_calls=[call])
        return status, body | {"usage": {"completion_tokens": 7}}, headers

    stopped, long, short = ask(
        bare, SamplingParams(stop=("on", "</a>")), SamplingParams(6), SamplingParams(7)
    )
    assert (stopped.text, stopped.calls) == ("<a>1</a>", [])
    assert (long.truncated, short.truncated) == (True, False)


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (completion("<a>1"), "<a>1</a>"),
        (completion("1", choice={"stop_reason": "END"}), "1END"),
        (completion("1"), "1"),
        (completion("<a>1", "length"), "<a>1"),
    ],
)
def test_a_reply_ends_with_its_stop_string_as_a_local_models_does(ask, answer, text):
    (reply,) = ask(lambda _: answer, SamplingParams(stop=("END", "</a>")))
    assert reply.text == text


class Adding(etude.Env):
    def tools(self):
        def add(a: int, b: int) -> int:
            """Add."""
            return a + b

        return [add]

    def step(self, action):
        return etude.Step(reward=float(action.text == "yes"), done=True)


def test_the_hosts_own_messages_go_back_as_they_came(score, host):
    def turn(number):
        call = {
            "id": f"call_{number}",
            "type": "function",
            "function": {"name": "add", "arguments": '{"a":1,  "b":2}'},
            "extra_content": {"google": {"thought_signature": f"signed {number}"}},
        }
        return completion(
            None, "tool_calls", reasoning_content=f" Hm {number}\n", tool_calls=[call]
        )

    def twice(request):
        return turn(len(request["messages"])) if len(request["messages"]) < 5 else None

    assert score(twice, Adding, TASKS[:1])["reward"] == 1
    expected = []
    for number in (1, 3):
        expected.append(turn(number)[1]["choices"][0]["message"])
        expected.append({"role": "tool", "content": "3", "tool_call_id": f"call_{number}"})
    assert host.requests[-1]["messages"][1:] == expected

    def no_reasoning(request):
        return (400, "No reasoning_content", {}) if "Hm" in str(request) else twice(request)

    assert score(no_reasoning, Adding, TASKS[:1])["reward"] == 1


def test_content_may_be_a_list_of_parts(ask):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    (reply,) = ask(
        lambda _: completion([thinking, *({"type": "text", "text": t} for t in ("y", "es"))])
    )
    assert (reply.thinking, reply.text) == ("Hm", "yes")


@pytest.mark.parametrize(
    "answer",
    [
        completion(None, refusal="I cannot."),
        completion([{"type": "refusal", "refusal": "I cannot."}]),
        completion("yes", "content_filter"),
        (*completion("yes", "error")[:2], SOON),
        (200, "The provider is down.", SOON),
    ],
)
def test_a_refused_filtered_or_broken_reply_is_unscored(score, answer):
    result = score(lambda request: "Task 2" in str(request) and answer, data=TASKS[:3])
    is_outage = result["missing"] == 1
    assert result["unscored"] == 1 and result["reward"] == (1 if is_outage else 2 / 3)
    assert is_outage != bool(re.search("refusal|filter", str(answer)))


def test_a_failure_is_tried_again_even_if_its_status_is_200(ask, host):
    for status in (200, 503):
        answers = iter([(status, "Down", SOON), None])
        (reply,) = ask(lambda _, answers=answers: next(answers))
        assert reply.text == "yes"


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, "The input token count (9) exceeds the maximum number allowed", etude.ContextFull),
        (400, "This model's maximum prompt length is 8", etude.ContextFull),
        (400, "'max_tokens' is too large: the maximum context length is 8", etude.ContextFull),
        (400, "API key not valid. Please pass a valid API key.", etude.InputError),
        (400, "Your credit balance is too low", etude.InputError),
        (401, "No", etude.InputError),
        (429, "insufficient_quota", etude.InputError),
        (429, "Slow down", endpoint_client.EndpointError),
    ],
)
def test_an_error_truncates_the_episode_stops_the_run_or_costs_the_episode(
    ask, monkeypatch, status, error, kind
):
    monkeypatch.setattr(endpoint_client, "LIMITED_SECONDS", 0.1)
    (found,) = ask(lambda _: (status, error, SOON))
    assert type(found) is kind and error in str(found)


def test_a_long_prompt_is_skipped_and_a_forbidden_one_is_an_error(score):
    def short(request):
        return (400, "context_length_exceeded", {}) if "Task 7" in str(request) else None

    assert score(short)["skipped"] == 1
    assert score(lambda request: "Task 23" in str(request) and (403, "No", {}))["errors"] == 1

    def refused_first(request):
        return (403, "No", {}) if "Task 1\\n" in str(request) else time.sleep(0.3)

    assert score(refused_first)["errors"] == 1


def test_a_host_gets_only_the_key_that_was_named_for_it(ask, host, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: private\nX-Token: private")
    monkeypatch.setenv("HOST_KEY", "its-own")
    ask(lambda _: None)
    (error,) = ask(lambda _: (401, "Bad key its-own", {}), key="HOST_KEY")
    assert [headers["Authorization"] for headers in host.headers] == [None, "Bearer its-own"]
    assert not any("private" in str(headers) for headers in host.headers)
    assert "Bad key [key]" in str(error)


def test_a_format_is_passed_on_and_a_host_that_ignores_it_is_found_out(ask, host):
    given = [{"choice": ["yes"]}, {"regex": "no+"}, {"json_schema": {"type": "integer"}}]
    samplings = [SamplingParams(format=OutputFormat.of(**one), thinking_budget=9) for one in given]
    chosen, *ignored = ask(lambda _: completion("yes"), *samplings)
    assert chosen.text == "yes" and all("did not hold its reply" in str(e) for e in ignored)
    assert [request.get("structured_outputs") for request in host.requests] == [*given[:2], None]
    assert host.requests[2]["response_format"]["json_schema"]["schema"] == {"type": "integer"}
    assert host.requests[0]["thinking_token_budget"] == 9
