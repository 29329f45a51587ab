"""vLLM's development routes: that its source has them, and the order in which they are called."""

import ast
import asyncio
import inspect
import json
import os
import re
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import parse_qs

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

import etude
from etude.core.engines import Request, SamplingParams
from etude.sampler import buckets
from etude.sampler.config import SamplerConfig, SamplerReports
from etude.sampler.vllm import dev_api, nccl
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.server import TRANSFER_FLAGS, VllmServer
from etude.sampler.vllm.spec import FP8, ROUTES_FLAG, VllmModelSpec
from etude.sampler.vllm.transfer import TransferUnavailable
from tests.private_names import SOURCE

ROUTES = [v for k, v in vars(dev_api).items() if k.isupper() and str(v).startswith("/")]
GOOD_MODEL = {"logprobs_mode": "processed_logprobs", "generation_config": "vllm"}


def installed_vllm():
    if venv := os.environ["ETUDE_VLLM"]:
        return next(Path(venv).glob("lib/*/site-packages/vllm"))
    return Path(find_spec("vllm").origin).parent


def test_one_module_names_them():
    names = [f'"{route.partition("?")[0]}' for route in ROUTES]
    pattern = re.compile("|".join([*names, "vllm\\.entrypoints", dev_api.DEV_MODE]))
    users = [p.name for p in (SOURCE / "sampler").rglob("*.py") if pattern.search(p.read_text())]
    assert users == ["dev_api.py"]


@pytest.mark.vllm
def test_the_installed_vllm_has_each_of_them():
    """It reads the source, so it takes no time to start a server."""
    root = installed_vllm().parent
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
        parameters = parse_qs(query).keys() - {"tags"}  # which it reads from the raw request
        assert_takes(entry_points, rf'@router\.\w+\(\s*"{path}"', parameters)
    assert 'query_params.getlist("tags")' in entry_points
    call = dev_api.reload_weights_call(Path())
    assert_takes(source_of("vllm/v1/worker"), rf"def {call['method']}\(\n", call["kwargs"])


@pytest.mark.vllm
def test_the_installed_vllm_transfers_and_reports_as_etude_expects():
    """What only a GPU would run is checked against the source."""
    root = installed_vllm()

    def members(file, name):
        tree = ast.parse((root / file).read_text())
        (found,) = (n for n in tree.body if isinstance(n, ast.ClassDef) and n.name == name)
        fields = {n.target.id for n in found.body if isinstance(n, ast.AnnAssign)}
        return fields | {n.name for n in found.body if isinstance(n, ast.FunctionDef)}

    transfer = "distributed/weight_transfer"
    init = members(f"{transfer}/nccl_common.py", "NCCLWeightTransferInitInfo")
    assert dev_api.nccl_init_info("", 2).keys() <= init
    (bucket,) = buckets.pack_buckets([("a", torch.ones(1))])
    update = members(f"{transfer}/nccl_engine.py", "NCCLWeightTransferUpdateInfo")
    assert bucket.contents.keys() <= update
    padding = re.findall(
        r"^ALIGN = (\d+)", (root / transfer / "packed_tensor.py").read_text(), re.M
    )
    assert all(buckets.ALIGNMENT % int(size) == 0 for size in padding)
    hooks = {
        "init_transfer_engine",
        "start_weight_update",
        "receive_weights",
        "finish_weight_update",
    }
    assert hooks <= members(f"{transfer}/ipc_engine.py", "IPCWeightTransferEngine")
    reload = "model_executor/model_loader/reload"
    counts = {"can_load", "load_numel", "loaded_weights"}
    assert counts <= members(f"{reload}/types.py", "LayerReloadingInfo")
    for file, definition in {
        f"{reload}/layerwise.py": "def get_layerwise_info(",
        f"{reload}/meta.py": "\nSKIP_LOAD_TENSORS",
        f"{reload}/utils.py": '"weight_loader_numel"',
        "model_executor/layers/attention/__init__.py": "def is_deferred_attention_layer(",
        "model_executor/layers/vocab_parallel_embedding.py": "self.num_embeddings_padded =",
    }.items():
        assert definition in (root / file).read_text(), definition
    if (root / reload / "direct.py").exists():  # another way to reload, which must be turned off
        assert re.search('"VLLM_RELOAD_MODE".*"layerwise"', (root / "envs.py").read_text())

    wrapper = (root / "distributed/device_communicators/pynccl_wrapper.py").read_text()
    for name, arguments in nccl.ARGUMENTS.items():
        if name == "ncclGetLastError" and name not in wrapper:  # 0.32 does not call it
            continue
        listed = re.search(rf'"{name}",\s*[\w.]+,\s*\[(.*?),?\s*\]', wrapper, re.DOTALL)[1]
        assert len(listed.split(",")) == len(arguments), name
    for name, value in ("Uint8", nccl.UINT8), ("Float32", nccl.FLOAT32), ("Sum", nccl.SUM):
        assert f"nccl{name} = {value}\n" in wrapper

    assert 'frozenset(("weights", "kv_cache"))' in (root / "v1/executor/abstract.py").read_text()
    assert f'"{FP8}":' in (root / "config/quantization.py").read_text()
    assert "routed_experts_prompt_start" in members("sampling_params.py", "SamplingParams")
    protocol = "entrypoints/scale_out/token_in_token_out/protocol.py"
    assert {"routed_experts", "sampling_mask"} <= members(protocol, "GenerateChoiceBase")
    config = members("config/vllm.py", "VllmConfig")
    assert {f"{part}_config" for part in dev_api.ServerSettings._fields} <= config
    arguments = members("engine/arg_utils.py", "EngineArgs")
    flags = [*TRANSFER_FLAGS[::2], ROUTES_FLAG, "--return-sampling-mask", "--max-logprobs"]
    assert {flag[2:].replace("-", "_") for flag in flags} <= arguments


def test_a_cuda_handle_is_cut_where_the_receiver_puts_it_together():
    names = list(inspect.signature(rebuild_cuda_tensor).parameters)
    assert (names[3], names[6], len(names)) == ("tensor_offset", "storage_device", 15)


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


def connect(fake, lora_rank=0, quantization=None, **spec):
    url = f"http://127.0.0.1:{fake.server_port}/v1"
    config = SamplerConfig(backend="vllm", base_url=url, quantization=quantization)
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
    fake.settings = {"model_config": GOOD_MODEL | {"max_logprobs": 20}}
    with pytest.raises(etude.InputError) as refusal:
        connect(fake, quantization="fp8", expert_layers=(1,), reports=SamplerReports(True, 50))
    assert str(refusal.value).partition("started with: ")[2].split("; ") == [
        "--enable-return-routed-experts",
        "--max-logprobs 62",
        "--quantization fp8_per_channel.",
    ]
    assert not connect(fake, expert_layers=(1,), reports=SamplerReports(None)).reports_routes
    fake.settings = {"model_config": GOOD_MODEL | {"quantization": "fp8"}}
    with pytest.raises(etude.InputError, match="with: no quantisation"):
        connect(fake)


def test_an_existing_server_is_refused_a_model_that_it_would_reload_in_part(fake):
    oss, mixture = ({"model_type": m, "expert_layers": (1,)} for m in ("gpt_oss", "qwen3_moe"))
    lora = {"max_lora_rank": 8}
    fake.settings |= {"device_config": {"device_type": "cuda"}, "lora_config": lora}
    with pytest.raises(etude.InputError, match="gpt_oss model's experts and attention sinks"):
        connect(fake, **oss)
    assert connect(fake, lora_rank=8, **oss) and connect(fake, **mixture)
    fake.settings["device_config"] = {"device_type": "cpu"}
    with pytest.raises(etude.InputError, match="qwen3_moe model's experts on a CPU"):
        connect(fake, **mixture)


def test_a_server_that_cannot_be_streamed_to_says_why_and_reads_the_stream_out(fake):
    stream = iter([("a", torch.ones(1))])
    with closing(VllmSampler(connect(fake), str)) as sampler:
        with pytest.raises(TransferUnavailable, match="not started with --weight-transfer-config"):
            sampler.update_weights(0, stream)
        assert next(stream, None) is None
    assert ("/resume", {}) not in fake.calls
