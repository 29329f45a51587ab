from etude.core.engines import Request, SamplingParams
from etude.model.source import Source
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.service.models import adapter_swap, multi_lora
from tests.tiny import load


def test_a_short_request_does_not_wait_for_long_ones_that_hold_every_cache(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(multi_lora, "TIME_SLICE_SECONDS", 0)
    adapter_swap.adapt_head(model := load(tiny(), lora_rank=1))
    settings = {"rank": 1, "seed": 0, "train_attn": True, "train_mlp": True, "train_unembed": True}
    scheduler = multi_lora.MultiLoraScheduler(Engine(model, SamplerConfig(), 64, str))
    request = Request([5], SamplingParams(20))
    long = []
    for folder in (tmp_path / str(i) for i in range(multi_lora.MAX_ACTIVE_ADAPTERS)):
        folder.mkdir()
        adapter_swap.AdapterSwap(model).create(settings).write(folder, Source("tiny"))
        long.append(scheduler.submit(folder, [request]))
    scheduler.step()
    _, short = scheduler.submit(None, [Request([5], SamplingParams(2))])
    while not short.done():
        scheduler.step()
    assert not any(done.done() for _, done in long)
    alone, _ = scheduler.submit(None, [request])
    while scheduler.step():
        pass
    assert all(samples[0].tokens == alone[0].tokens for samples, _ in long)  # new adapters add 0
