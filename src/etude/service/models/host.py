"""A loaded model's process. Its main thread does all torch work, training and sampling in turn."""

import asyncio
import pickle
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from etude.chat.template import ChatTemplate
from etude.chat.tokenizer import SafeTokenizer
from etude.core.engines import Branch, Datum
from etude.core.errors import RunError
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.model import weights
from etude.model.config import ModelConfig
from etude.model.lora import Adapter
from etude.model.source import Source
from etude.optim.allocator import retained_memory
from etude.optim.config import OptimizerConfig
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.sampler.loop import EngineLoop
from etude.service.models.adapter_swap import AdapterSwap, adapt_head
from etude.service.models.batches import Limits
from etude.service.models.completions import CompletionHandler
from etude.service.models.multi_lora import LANES, MultiLoraScheduler
from etude.service.models.requests import HostWork, Scored
from etude.service.models.tenants import Tenants
from etude.system.rpc import RpcChannel, Stream, carry


def serve(work: HostWork) -> None:
    with retained_memory():
        ModelHost(work).run()


class ModelHost:
    def __init__(self, work: HostWork) -> None:
        self._work, config, base = work, work.config, work.base
        # Not compiled: each adapter's rank and layers would need graphs of their own.
        model = weights.load_model(base, ModelConfig(name=base.name, lora_rank=1, compile=False))
        adapt_head(model)
        self._slots = AdapterSwap(model)
        context = min(config.max_context, model.context_limit or config.max_context)
        self._limits = limits = Limits(
            context, len(model.net.get_input_embeddings().weight), config.max_request_tokens
        )
        decode = SafeTokenizer(weights.load_tokenizer(base)).decode
        engine = Engine(model, SamplerConfig(), context, decode)
        self._learner = LocalLearner(model, base, LearnerConfig(), OptimizerConfig())
        if (free := model.backend.free_memory()) is not None:  # a third is for the adapters
            engine.fit_cache(free / 3 / LANES)
            self._learner.fit_memory(free / 3)
        self._lanes = MultiLoraScheduler(engine)
        self._tenants = Tenants(self._learner, self._slots, base, config.max_adapters, limits)
        self._loop = EngineLoop([self._lanes], share_time=True)
        self._replies = CompletionHandler(
            self._lanes, limits, self._template, self._score, self._loop.wake.set
        )
        print(f"{base.name} is loaded on {model.device}.", flush=True)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._loop.stop())
        threading.Thread(target=asyncio.run, args=(self._listen(),), daemon=True).start()
        self._loop.run_forever(self._unload_idle, idle_seconds=0.5)
        self._tenants.put_away(0)
        time.sleep(0.2)  # for the last answers to leave

    def _unload_idle(self) -> None:
        since = time.monotonic() - self._work.config.idle_seconds
        with suppress(RunError):  # on a full disk, they stay in memory
            self._tenants.put_away(len(self._tenants), since)
        self._lanes.drop_idle(since)

    async def _listen(self) -> None:
        async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            handlers: dict[str, Any] = {"train": self._train, "sample": self._replies.sample}
            handlers["score_labels"] = self._score_labels
            link, stream = RpcChannel(handlers), Stream(reader, writer)
            handlers["complete"] = partial(self._replies.complete, link.call)
            with suppress(OSError):
                await carry(link, stream, stream.send, pickle.dumps, pickle.loads)

        await (await asyncio.start_unix_server(answer, self._work.socket)).serve_forever()

    async def _train(self, verb: str, *arguments: Any) -> Any:
        return await self._loop.call(partial(getattr(self._tenants, verb), *arguments))

    async def _score(self, folder: Path | None, tokens: list[int], count: int) -> list[Scored]:
        def score() -> list[Scored]:
            own = self._forward(folder, Branch(tokens, range(1, len(tokens))))
            tops = self._learner.model.top_logprobs(tokens[:-1], count) if count else repeat([])
            return list(zip(own, tops, strict=False))

        return [(None, []), *(await self._loop.call(score) if len(tokens) > 1 else ())]

    async def _score_labels(self, folder: Path | None, branch: Branch) -> Any:
        self._limits.check(branch.tokens)
        self._limits.check_ids(np.asarray(branch.labels))
        self._limits.check_total(len(branch.targets))
        return await self._loop.call(partial(self._forward, folder, branch))

    def _forward(self, folder: Path | None, branch: Branch) -> list[float]:
        """The log-probs of a branch's targets, under the adapter in `folder` or the base."""
        self._slots.install(self._slots.placed(Adapter.read(folder), False) if folder else None)
        return list(self._learner.forward([Datum([branch])], 1.0).logprobs[0].tolist())

    def _template(self, folder: Path | None) -> ChatTemplate:
        model = self._learner.model
        tokenizer = weights.load_tokenizer(Source(str(folder)) if folder else self._work.base)
        if model.vision and not tokenizer.chat_template:
            tokenizer.chat_template = model.vision.processor.chat_template
        return ChatTemplate(tokenizer, model.stop_ids)
