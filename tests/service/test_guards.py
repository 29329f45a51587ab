"""What a user may not see, touch or ask for."""

import io
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as open_socket

import etude
from etude.core.settings import Settings
from etude.service.jobs import validation
from etude.service.tinker import messages_pb2
from etude.training.config import Recipe
from tests.service.running import Running
from tests.service.test_jobs import QA

PLAIN = {"model": {"name": "tiny"}, "env": {"name": "calculator"}}
DENSE = {"curate": True, "retrieval": "dense", "embedding": "/etc"}
LAB = {"name": "m", "base_url": "http://127.0.0.1:9/v1"}


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def test_no_route_shows_or_changes_what_is_anothers(service, connect):
    key = service.user()
    job = etude.Client(service.url, key).submit(**QA, steps=1)
    client = connect(service, key)
    training = client.create_lora_training_client("tiny", 1).result()
    path, model = training.save_state("one").result().path, training.model_id
    session = model.partition(":")[0]
    client.create_sampling_client(model_path=path).result()
    before = job.wait()
    with service.http(key) as owner, service.http(service.user(runs_code=True)) as other:
        upload = owner.post("/api/uploads", content=zipped({"a": "b"})).json()["id"]
        other_session = other.post("/api/v1/create_session", json={}).json()
        ids = {"jobs": job.id, "keys": owner.get("/api/keys").json()[0]["id"], "sessions": session}
        ids |= {"samplers": f"{session}:sample:0", "training_runs": model}
        rest = {"kind": "weights", "name": "one", "file": "adapter_config.json"}
        secrets = [*ids.values(), owner.get("/api/about").json()["user"]]
        for route, methods in other.get("/openapi.json").json()["paths"].items():
            if (kind := re.search(r"(\w+)/\{(id|run)\}", route)) is None:
                assert "get" not in methods or not any(s in other.get(route).text for s in secrets)
                continue
            file = {"name": "run.json"} if kind[1] == "jobs" else {}
            url = route.format(**{kind[2]: ids[kind[1]]} | rest | file)
            for method in methods:
                assert other.request(method, url, json={}).status_code == 404, (method, url)
                assert method != "get" or owner.get(url).is_success, url

        turn, new = (
            {"model_id": model, "seq_id": 2},
            {"model_seq_id": 7, "sampling_session_seq_id": 7},
        )
        prompt = {"prompt": {"chunks": [{"tokens": [1]}]}, "sampling_params": {}}
        named = [
            *(
                (f"v1/{verb}", turn)
                for verb in (
                    "get_info",
                    "unload_model",
                    "optim_step",
                    "save_weights",
                    "save_weights_for_sampler",
                )
            ),
            ("v1/session_heartbeat", {"session_id": session}),
            (
                "v1/create_model",
                new | {"session_id": session, "base_model": "tiny", "lora_config": {"rank": 1}},
            ),
            ("v1/load_weights", other_session | new | {"path": path}),
            ("v1/create_sampling_session", other_session | new | {"model_path": path}),
            ("v1/create_sampling_session", new | {"session_id": session, "base_model": "tiny"}),
            ("v1/asample", prompt | {"model_path": path}),
            ("v1/asample", prompt | {"sampling_session_id": ids["samplers"]}),
            ("v1/retrieve_future", {"request_id": f"{model}:1"}),
            ("v1/weights_info", {"tinker_path": path}),
            ("jobs", {"recipe": PLAIN, "upload": upload}),
            ("jobs", {"recipe": PLAIN | {"model": {"name": f"job:{job.id}"}}}),
            *(
                ("../v1/completions", {"model": name, "prompt": "a"})
                for name in (path, f"job:{job.id}")
            ),
        ]
        for route, body in named:
            assert other.post(f"/api/{route}", json=body).status_code == 404, route
        header = messages_pb2.ForwardBackwardHeader(**turn).SerializeToString()
        assert other.post("/api/v1/forward_backward", content=header).status_code == 404
        assert other.patch("/api/users/me", json={"role": "admin"}).status_code == 403
        assert other.post("/api/keys", params={"user": "admin"}).status_code == 403
        with pytest.raises(InvalidStatus, match="404"):
            lease = f"ws{service.url[4:]}/api/jobs/{job.id}/lease"
            open_socket(
                lease,
                additional_headers={"Authorization": other.headers["authorization"]},
                proxy=None,
            )
        for name in ("..%2Flog.txt", "%2E%2E/%2E%2E/%2E%2E/service.db", "%2Fetc%2Fpasswd"):
            assert owner.get(f"/api/jobs/{job.id}/files/{name}").status_code == 404
    assert job.status() == before and training.save_state("two").result()


def test_every_route_but_health_and_the_docs_needs_a_key_that_is_not_revoked(
    service, cli, monkeypatch
):
    monkeypatch.setenv("ETUDE_URL", service.url)
    monkeypatch.setenv("ETUDE_API_KEY", service.key)
    key = cli("users", "add", "lab-1", "gpus=2").stdout.strip()
    assert not any(
        key[-20:].encode() in path.read_bytes() for path in service.folder.glob("service.db*")
    )
    with service.http(key) as http:
        assert http.get("/api/about").json()["rights"]["gpus"] == 2
        assert 'etude_capacity{resource="cpus"} 8.0' in http.get("/metrics").text
        cli("keys", "revoke", http.get("/api/keys").json()[0]["id"])
        for route, methods in http.get("/openapi.json").json()["paths"].items():
            for method in methods:
                assert http.request(method, route).status_code == (
                    200 if route == "/health" else 401
                )
        assert http.get("/docs").is_success


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"name": "/etc"}}, "not one that the admin allows"),
        ({"model": {"name": "tiny", "revision": "refs/pr/1"}}, "model.revision may not"),
        ({"model": {"name": "tiny", "chat_template": "/etc/passwd"}}, "not a file in the job's"),
        ({"env": {"name": "os:system"}}, "may not run here"),
        ({"env": {"name": "/tmp/x.py:f"}}, "may not run here"),
        ({"env": {"name": "ws://127.0.0.1:9"}}, "may not run here"),
        ({"env": {"name": "trl", "functions": ["os:system"]}}, "may not run here"),
        ({"env": {"name": "mix", "parts": {"a": {"name": "os:system"}}}}, "env.parts.a.name"),
        ({"env": {"name": "qa", "data": "/etc/x.csv"}}, "env.data may not"),
        ({"env": {"name": "qa", "mcp": {"a": {"command": ["sh"]}}}}, "env.mcp may not"),
        ({"env": {"name": "search", "passages": "../../service.db"}}, "not a file in the job's"),
        ({"model": {"script": "os:system"}}, "names Python to import"),
        ({"env": {"name": "qa", "skills": {"library": "/etc"}}}, "not a file in the job's"),
        ({"env": {"name": "qa", "skills": DENSE}}, "not one that the admin allows"),
        ({"env": {"name": "qa", "reward_models": {"m": {"name": "/etc"}}}}, "not one that the"),
        (
            {"env": {"name": "qa", "reward_models": {"m": {"name": "tiny", "device": "cuda:3"}}}},
            "env.reward_models.m.device may not",
        ),
        ({"algorithm": {"loss": "os:system"}}, "names Python to import"),
        ({"sandbox": {"backend": "unisolated"}}, "sandbox.backend may not"),
        ({"sandbox": {"system": "/"}}, "sandbox.system may not"),
        (
            {"sampler": {"backend": "vllm", "base_url": "http://127.0.0.1:9"}},
            "sampler.base_url may not",
        ),
        ({"sampler": {"backend": "vllm", "venv": "/tmp"}}, "sampler.venv may not"),
        ({"cluster": {"address": "127.0.0.1:9"}}, "the admin's to set"),
        ({"cluster": {"pass_env": ["LAB_KEY"]}}, "cluster.pass_env may not"),
        ({"rollout": {"workers": 2}}, "rollout.workers may not"),
        ({"env": {"name": "browse", "search_url": "unused"}}, "env.search_url may not"),
        ({"env": {"name": "browse", "allow_hosts": ["unused"]}}, "env.allow_hosts may not"),
        ({"logging": {"wandb": "a"}}, "logging.wandb may not"),
        ({"model": LAB | {"base_url": "http://127.0.0.1:9/v1/../x"}}, "not an endpoint that"),
        ({"model": LAB | {"api_key_env": "HOME"}}, "api_key_env may not"),
        ({"policies": {"j": {"name": "/etc"}}, "roles": {"judge": "j"}}, "not one that the admin"),
    ],
)
def test_a_recipe_names_no_path_code_or_address_of_the_servers(service, change, message):
    with service.http() as http:
        refused = http.post("/api/jobs", json={"recipe": PLAIN | change})
    assert refused.is_client_error and message in refused.json()["detail"]


def test_the_tables_that_are_unrestricted_hold_no_text_but_these():
    tables = {
        name: Recipe.model_fields[name].annotation
        for name in (*validation.UNRESTRICTED, "rollout", "algorithm")
    }
    assert all(issubclass(table, Settings) for table in tables.values())
    fields = {
        f"{k}.{n}": f.annotation for k, t in tables.items() for n, f in t.model_fields.items()
    }
    texts = {key for key, kind in fields.items() if re.search(r"\b(str|Any|Path)\b", str(kind))}
    assert texts == {
        "eval.opponents",  # only names under [policies], which are checked
        *(f"rollout.{key}" for key in ("stop", "json_schema", "regex", "choice")),
        *(
            f"algorithm.{key}"
            for key in ("name", "advantage", "loss", "teachers", "solution_column")
        ),
    }


@pytest.mark.parametrize(
    "task",
    [
        {"prompt": [{"role": "user", "content": "", "images": ["PATH"]}]},
        {"prompt": [{"role": "user", "content": [{"type": "image", "path": "PATH"}]}]},
        {"prompt": "Look.", "images": ["PATH"]},
    ],
)
def test_a_task_cannot_show_a_file_of_the_servers(service, tmp_path, task):
    import PIL.Image

    PIL.Image.new("RGB", (4, 4)).save(tmp_path / "private.png")
    line = json.dumps(task).replace("PATH", str(tmp_path / "private.png"))
    with service.http() as http:
        upload = http.post("/api/uploads", content=zipped({"tasks/0-train.jsonl": line})).json()[
            "id"
        ]
        spec = {"recipe": PLAIN | {"env": {"name": "chat"}}, "upload": upload, "kind": "infer"}
        job = etude.Client(service.url, service.key).job(
            http.post("/api/jobs", json=spec).json()["id"]
        )
    assert "line 1 is not a task" in job.wait()["reason"]


def test_a_file_that_a_key_names_goes_with_the_job(service, tmp_path):
    (tmp_path / "passages.jsonl").write_text('{"title": "Peru", "text": "Lima is its capital."}\n')
    env = {"name": "search", "passages": tmp_path / "passages.jsonl"}
    job = service.client().submit(**QA | {"env": env}, kind="eval")
    (tmp_path / "passages.jsonl").unlink()
    assert job.wait()["result"]["unscored"] == 0 and not job.status()["client"]


def test_sizes_and_quotas_are_refused(service):
    with service.http(service.user(max_jobs=0, storage_gb=1e-9)) as http:
        for content, status in [
            (zipped({"../a": ""}), 400),
            (b"no", 400),
            (zipped({"a": "0" * 3_000_000}), 413),
        ]:
            assert http.post("/api/uploads", content=content).status_code == status
        for content in (b" " * 1_100_000, iter([b" " * 100_000] * 11)):
            assert "limit of 1 MB" in http.post("/api/jobs", content=content).json()["detail"]
        assert "0 unfinished jobs" in http.post("/api/jobs", json={"recipe": PLAIN}).text
        assert http.post("/api/uploads", content=zipped({"a": ""})).is_success
        assert "over your quota" in http.post("/api/uploads", content=zipped({"b": ""})).text


def test_one_users_rate_is_not_anothers(tmp_path):
    with (
        Running(tmp_path, "requests_per_second=0.5", preload=False) as service,
        service.http(service.user()) as http,
    ):
        answers = [http.get("/api/about") for _ in range(30)]
        refused = next(answer for answer in answers if answer.status_code == 429)
        assert "0.5 requests a second" in refused.text and answers[0].is_success
        assert httpx.get(
            f"{service.url}/api/about", headers={"X-API-Key": service.key}, trust_env=False
        ).is_success


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(service, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json"]
    command += [
        "--checks=not_a_server_error",
        "--max-examples=15",
        "--seed=0",
        "--phases=coverage,fuzzing",
    ]
    command += ["--exclude-path=/api/keys/{id}", "--suppress-health-check=all"]
    command += ["--header", f"Authorization: Bearer {service.user(role='admin')}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]


@pytest.mark.slow
def test_one_job_trains_a_reward_model_and_another_is_rewarded_by_it(service):
    client = etude.Client(service.url, service.user())
    pairs = [{"prompt": "Pet?", "chosen": "A cat.", "rejected": "No"}]
    first = client.submit(model="tiny", env="chat", data=pairs, algorithm="reward", steps=1)
    assert first.wait()["state"] == "finished"
    env = {"name": "scored", "reward_models": {"m": {"name": f"job:{first.id}@best"}}}
    second = client.submit(
        model="tiny", env=env, data=[{"prompt": "Pet?"}], rollout={"max_tokens": 4}, steps=1
    )
    assert second.wait()["state"] == "finished"
