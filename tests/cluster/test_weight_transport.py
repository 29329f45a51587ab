"""A broadcast to vLLM samplers over gloo, with threads for workers and mocks for servers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.server import ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch

from etude.cluster import weight_transport
from etude.cluster.rendezvous import Rendezvous
from etude.model.backend import Backend
from etude.sampler import buckets
from etude.sampler.vllm import client, dev_api, transfer
from etude.system.http import LOOPBACK, interface_of
from tests.sampler.test_vllm_dev_api import GOOD_MODEL, FakeVllm, connect

CPU = torch.device("cpu")
WEIGHTS = [(str(i), torch.full([4], float(i))) for i in range(5)]


class SlowVllm(FakeVllm):
    """Its first bucket takes `server.delay` seconds."""

    def do_POST(self):
        if self.path == "/collective_rpc":
            return self.answer({"results": [""]})
        if self.path == dev_api.UPDATE_WEIGHTS:
            delay, self.server.delay = self.server.delay, 0
            if self.server.ended.wait(delay):
                return None
        return super().do_POST()


@pytest.mark.parametrize("delay", [1.2, 60], ids=["slow", "stuck"])
def test_one_slow_server_does_not_fail_the_update_of_another(tmp_path, monkeypatch, delay):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface_of(LOOPBACK))
    monkeypatch.setattr(weight_transport, "SECONDS", 0.7)
    monkeypatch.setattr(weight_transport, "GLOO_BUCKET_BYTES", 16)
    monkeypatch.setattr(transfer, "SECONDS", 2.0)
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 16)
    learner = SimpleNamespace(is_rank0=True, model=SimpleNamespace(backend=Backend(CPU)))
    monkeypatch.setattr(client, "NcclChannel", transfer.SharedBuffer)
    monkeypatch.setattr(weight_transport, "weights_of", lambda *_: iter(WEIGHTS))
    monkeypatch.setattr(weight_transport, "learner_of", lambda *_: learner)
    meeting = Rendezvous(3, str(tmp_path / "store"))

    def worker(sampler=None):
        return SimpleNamespace(engines={"p": SimpleNamespace(sampler=sampler)}, process_groups={})

    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        servers, receiving = [], []
        for rank, seconds in enumerate((0, delay), 1):
            server = stack.enter_context(ThreadingHTTPServer((LOOPBACK, 0), SlowVllm))
            server.calls, server.settings = [], {"model_config": GOOD_MODEL}
            server.delay, server.ended = seconds, threading.Event()
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(server.ended.set)
            sampler = stack.enter_context(closing(client.VllmSampler(connect(server), str)))
            arguments = worker(sampler), "p", True, 1, meeting, rank
            servers.append(server)
            receiving.append(pool.submit(weight_transport._receive, *arguments))
        assert weight_transport._send(sender := worker(), "p", True, meeting) == 5 * 16
        errors = [type(each.exception()) for each in receiving]
    assert sender.process_groups
    assert errors == [type(None), type(None) if delay < 2 else transfer.TransferUnavailable]
    sent = [body["update_info"]["names"] for _, body in servers[0].calls if "update_info" in body]
    assert sent == [["0"], ["1"], ["2"], ["3"], ["4"], []]
