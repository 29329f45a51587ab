"""vLLM's development routes: that its source has them, and the order in which they are called."""

import asyncio
import json
import os
import re
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import pytest
import torch

import etude
from etude.core.engines import Request, SamplingParams
from etude.sampler.config import SamplerConfig
from etude.sampler.vllm import dev_api
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.server import VllmModelSpec, VllmServer
from tests.private_names import SOURCE

ROUTES = [v for k, v in vars(dev_api).items() if k.isupper() and v.startswith("/")]
GOOD_MODEL = {"logprobs_mode": "processed_logprobs", "generation_config": "vllm"}


def test_one_module_names_them():
    names = [f'"{route.partition("?")[0]}' for route in ROUTES]
    pattern = re.compile("|".join([*names, "vllm\\.entrypoints", dev_api.DEV_MODE]))
    users = [p.name for p in (SOURCE / "sampler").rglob("*.py") if pattern.search(p.read_text())]
    assert users == ["dev_api.py"]


@pytest.mark.vllm
def test_the_installed_vllm_has_each_of_them():
    """It reads the source, so it takes no time to start a server."""
    (root,) = Path(os.environ["ETUDE_VLLM"]).glob("lib/*/site-packages")
    assert (root / f"{dev_api.ENTRY_POINT.replace('.', '/')}.py").exists(), dev_api.ENTRY_POINT
    assert dev_api.DEV_MODE in (root / "vllm/envs.py").read_text(), dev_api.DEV_MODE

    def source_of(package):
        return "\n".join(path.read_text() for path in (root / package).rglob("*.py"))

    def assert_takes(source, definition, parameters):
        found = re.search(rf"{definition}(.*?)\)( -> [^:]+)?:\n", source, re.DOTALL)
        assert found, f"vLLM no longer has {definition}"
        for parameter in parameters:
            assert f"{parameter}:" in found[1], f"vLLM's {definition} no longer takes {parameter}"

    entry_points = source_of("vllm/entrypoints")
    for route in ROUTES:
        path, _, query = route.partition("?")
        assert_takes(entry_points, rf'@router\.\w+\(\s*"{path}"', parse_qs(query))
    call = dev_api.reload_weights_call(Path())
    assert_takes(source_of("vllm/v1/worker"), rf"def {call['method']}\(\n", call["kwargs"])


class FakeVllm(BaseHTTPRequestHandler):
    """Gives two tokens a request, as a server does whose replies keep being aborted."""

    def do_GET(self):
        self.answer({"data": [{"id": "m"}], "vllm_config": self.server.settings})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        self.server.calls.append((self.path, body))
        length = len(body.get("prompt", ()))
        choice = {"token_ids": [length, length + 1], "logprobs": {"token_logprobs": [-1.0, -2.0]}}
        self.answer({"success": True, "choices": [choice], "usage": {"total_tokens": 2}})

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def fake():
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeVllm) as server:
        server.calls, server.settings = [], {"model_config": GOOD_MODEL}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def connect(fake, lora_rank=0, **spec):
    config = SamplerConfig(backend="vllm", base_url=f"http://127.0.0.1:{fake.server_port}/v1")
    cpu = torch.device("cpu")
    return VllmServer(config, VllmModelSpec("m", None, "float32", cpu, 64, 99, lora_rank, **spec))


def test_an_update_pauses_reloads_clears_the_cache_and_resumes(fake):
    with closing(VllmSampler(connect(fake), str)) as sampler:
        sampler.update_weights(3, Path("/weights"))
        assert fake.calls == [
            ("/pause?mode=abort&clear_cache=false", {}),
            (
                "/collective_rpc",
                {"method": "reload_weights", "kwargs": {"weights_path": "/weights"}},
            ),
            ("/reset_prefix_cache?reset_running_requests=true", {}),
            ("/resume", {}),
        ]
        request = Request([7], SamplingParams(8, stop_ids=frozenset({3})))
        (sample,) = asyncio.run(sampler.sample([request]))
    assert (sample.tokens, sample.logprobs) == ([1, 2, 3], [-1, -2, -1])
    assert (sample.versions, sample.finish) == ([3] * 3, "stop")


def test_an_existing_server_is_told_each_setting_that_it_lacks(fake):
    fake.settings = {"model_config": {"max_model_len": 32}}
    with pytest.raises(etude.InputError) as refusal:
        connect(fake, lora_rank=12)
    assert str(refusal.value).partition("started with: ")[2].split("; ") == [
        "--logprobs-mode processed_logprobs --generation-config vllm",
        "--max-model-len 64",
        "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
        "--max-lora-rank 16.",
    ]
    lora = {"max_lora_rank": 16, "enable_embedding_modules": False}
    fake.settings = {"model_config": GOOD_MODEL, "lora_config": lora}
    with pytest.raises(etude.InputError, match=r"with: --enable-lora-embedding-modules\."):
        connect(fake, lora_rank=12, lora_layers=frozenset({"lm_head"}))
    with pytest.raises(etude.InputError, match="with: an untied model"):
        connect(fake, tied=True)
