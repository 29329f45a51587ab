"""A loaded model's process.

The main thread does all torch work, training and sampling in turn. A second thread runs an event
loop that takes the service's calls from a socket. It hands their torch work to the main thread, and
their text to worker processes.
"""

import asyncio
import gc
import pickle
import signal
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from etude.chat.template import ChatTemplate
from etude.chat.tokenizer import SafeTokenizer
from etude.core.engines import Branch, Datum
from etude.core.errors import EtudeError, InputError, RunError, describe
from etude.learner.config import LearnerConfig
from etude.model import score_head, weights
from etude.model.config import ModelConfig
from etude.model.lora_batch import AdapterFactors, applying_one, share_layers
from etude.optim.allocator import retained_memory
from etude.optim.config import OptimizerConfig
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.sampler.loop import EngineLoop
from etude.service.models.adapters import REWARD_MODEL, AdapterLoader
from etude.service.models.completions import CompletionHandler
from etude.service.models.requests import HostWork, PromptLogprob, RequestLimits
from etude.service.models.scheduling import ModelScheduler
from etude.service.models.shared_learner import AdapterPass, Passes, SharedLearner
from etude.service.models.tenants import TenantTrainer
from etude.service.models.text_pool import TextPool, TextSetup
from etude.system.rpc import RpcChannel, Stream, carry

SMALL_REQUEST_BYTES = 1 << 17
"""A training request this small is decoded ahead of its turn, to see if it can join a pass."""
SLOW_GRAMMAR_SECONDS = 0.5


def serve(work: HostWork) -> str:
    """Returns at once, with the reason, if the model is not one that writes text."""
    if score_head.is_classifier(work.base, weights.load_meta_model(work.base).net.config):
        return REWARD_MODEL
    with retained_memory():
        ModelHost(work).run()
    return ""


class ModelHost:
    """One base model, with a sampler and a learner that every user's adapters share."""

    def __init__(self, work: HostWork) -> None:
        self._work = work
        config, base = work.config, work.base
        # Not compiled: each adapter's rank and layers would need graphs of their own.
        model = weights.load_model(base, ModelConfig(name=base.name, lora_rank=1, compile=False))
        share_layers(model)
        self._loader = AdapterLoader(model)
        context = min(config.max_context, model.context_limit or config.max_context)
        vocabulary = len(model.net.get_input_embeddings().weight)
        self._limits = limits = RequestLimits(context, vocabulary, config.max_request_tokens)
        tokenizer = weights.load_tokenizer(base)
        safe = SafeTokenizer(tokenizer)
        engine = Engine(model, SamplerConfig(), context, safe.decode, tokenizer_json=safe.to_json)
        engine.grammars.patience = SLOW_GRAMMAR_SECONDS
        self._learner = SharedLearner(model, base, LearnerConfig(), OptimizerConfig())
        free = model.backend.free_memory()
        if free is not None:  # The last third is for the adapters.
            engine.fit_cache(free / 3)
            self._learner.fit_memory(free / 3)
        self._scheduler = scheduler = ModelScheduler(engine, self._learner)
        self._trainer = TenantTrainer(
            self._learner, self._loader, base, config.max_adapters, limits, scheduler.give_way
        )
        self._loop = EngineLoop([scheduler])
        self._texts = texts = TextPool(self._text_setup(tokenizer))
        self._completions = CompletionHandler(
            scheduler, texts, limits, self._score_prompt, engine.grammars
        )
        print(f"{base.name} is loaded on {model.device}.", flush=True)

    def run(self) -> None:
        gc.freeze()  # or a full collection would stop every user while it walks torch's objects
        signal.signal(signal.SIGTERM, lambda *_: self._loop.stop())
        threading.Thread(target=asyncio.run, args=(self._listen(),), daemon=True).start()
        self._loop.run_forever(self._unload_idle, idle_seconds=0.5)
        self._trainer.offload(keep=0)
        time.sleep(0.2)  # for the last responses to leave
        self._texts.close()

    def _unload_idle(self) -> None:
        unused_since = time.monotonic() - self._work.config.idle_seconds
        with suppress(RunError):  # On a full disk, the adapters stay in memory.
            self._trainer.offload(self._work.config.max_adapters, unused_since)
        self._scheduler.sampler.drop_idle(unused_since)

    async def _listen(self) -> None:
        server = await asyncio.start_unix_server(self._serve_connection, self._work.socket)
        await server.serve_forever()

    async def _serve_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        handlers: dict[str, Any] = {
            "train": self._train,
            "sample": self._completions.sample,
            "score_labels": self._score_labels,
            "count_tokens": self._completions.count_tokens,
        }
        channel = RpcChannel(handlers)
        handlers["complete"] = partial(self._completions.complete, partial(channel.call, "choices"))
        stream = Stream(reader, writer)
        with suppress(OSError):
            await carry(channel, stream, stream.send, pickle.dumps, pickle.loads)

    async def _in_turn(self, user: str, work: Passes[Any], starts_early: bool = False) -> Any:
        return await asyncio.wrap_future(self._scheduler.submit(user, work, starts_early))

    async def _train(self, user: str, method: str, *arguments: Any) -> Any:
        def work() -> Passes[Any]:
            result = getattr(self._trainer, method)(*arguments)
            return (yield from result) if isinstance(result, Generator) else result

        is_small = method == "forward_backward" and len(arguments[-1]) <= SMALL_REQUEST_BYTES
        return await self._in_turn(user, work(), is_small)

    async def _score_prompt(
        self, user: str, adapter: Path | None, tokens: list[int], top_k: int
    ) -> list[PromptLogprob]:
        def score() -> Passes[list[PromptLogprob]]:
            factors, model = self._loader.load(adapter), self._learner.model
            logprobs = yield from _logprobs(factors, Branch(tokens, range(1, len(tokens))))
            with applying_one(factors):
                tops = model.top_logprobs(tokens[:-1], top_k) if top_k else repeat([])
            return list(zip(logprobs, tops, strict=False))

        scores = await self._in_turn(user, score()) if len(tokens) > 1 else []
        return [(None, []), *scores]

    async def _score_labels(self, user: str, adapter: Path | None, branch: Branch) -> Any:
        def score() -> Passes[list[float]]:
            self._limits.check_sequence(branch.tokens)
            self._limits.check_ids(np.asarray(branch.labels))
            self._limits.check_total(len(branch.targets))
            return (yield from _logprobs(self._loader.load(adapter), branch))

        return await self._in_turn(user, score())

    def _text_setup(self, tokenizer: Any) -> TextSetup:
        model = self._learner.model
        fallback = model.vision.processor.chat_template if model.vision else None
        tokenizer.chat_template = tokenizer.chat_template or fallback
        template: ChatTemplate | InputError
        try:
            template = ChatTemplate(tokenizer, model.stop_ids)
        except Exception as error:  # The model can still be trained.
            template = InputError(str(error) if isinstance(error, EtudeError) else describe(error))
        return TextSetup(pickle.dumps(template), model.stop_ids, fallback)


def _logprobs(adapter: AdapterFactors, branch: Branch) -> Passes[list[float]]:
    """The log-probs of a branch's targets."""
    output = yield AdapterPass(adapter, [Datum([branch])], len(branch.tokens))
    return list(output.scores.logprobs[0].tolist())
