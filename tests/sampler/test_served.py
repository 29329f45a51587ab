"""An export behind a stock vLLM server, from the virtual environment that ETUDE_VLLM names."""

import json
import os

import openai
import pytest

import etude
from etude.sampler.vllm.dev_api import ENTRY_POINT
from etude.sampler.vllm.server import ENVIRONMENT
from etude.system.http import listen
from etude.system.process import with_reaper
from etude.training.api import recipe_of
from etude.training.launch import workload_of
from etude.training.offline import run_evaluation
from tests.servers import running
from tests.tiny import make_tokenizer, real_template, save_model

pytestmark = pytest.mark.vllm

ENV = '''
import etude

class Twice(etude.Env):
    """Two questions, each answered with a call. Qwen3 drops the first one's thinking."""

    def reset(self, task):
        self.left = task.prompt.split()
        return self.left[0]

    def tools(self):
        return [self.size]

    def size(self, word: str) -> str:
        """Measure a word."""
        return f"{len(word)} letters"

    def step(self, action):
        self.left.pop(0)
        return etude.Step(self.left[0] if self.left else None, len(action.text) / 9, not self.left)
'''
WORDS = ["cat", "dog", "horse", "hen"]


def example(words, tools):
    messages = []
    for word in words:
        call = {"function": {"name": "size", "arguments": {"word": word}}}
        messages += [
            {"role": "user", "content": word},
            {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]},
            {"role": "tool", "content": f"{len(word)} letters"},
            {"role": "assistant", "content": f"It has {len(word)}.", "reasoning_content": "Say."},
        ]
    return {"messages": messages, "tools": tools}


def served_prompts(client, words, tools):
    """What an ordinary agent's requests become on the server."""
    messages, prompts = [], []
    for word in words:
        messages.append({"role": "user", "content": word})
        while messages[-1]["role"] != "assistant" and len(prompts) < 8:
            response = client.chat.completions.create(
                model="trained",
                messages=messages,
                tools=tools,
                temperature=0,
                max_tokens=128,
                extra_body={"return_token_ids": True},
            )
            prompts.append(response.prompt_token_ids)
            messages.append(response.choices[0].message.model_dump(exclude_none=True))
            for call in messages[-1].get("tool_calls", ()):
                result = f"{len(json.loads(call['function']['arguments'])['word'])} letters"
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return prompts


def test_a_stock_server_gives_an_export_the_prompts_that_evaluation_gave_it(tmp_path):
    base = save_model(
        tmp_path / "base",
        "qwen3",
        head_dim=32,
        hidden_size=64,
        intermediate_size=128,
        initializer_range=0.03,
        max_position_embeddings=2048,
    )
    tokenizer = make_tokenizer(real_template("qwen3"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(base)
    (tmp_path / "env.py").write_text(ENV)
    env, pairs = f"{tmp_path}/env.py:Twice", [(a, b) for a in WORDS for b in WORDS if a != b]
    (tasks := tmp_path / "tasks.jsonl").write_text(
        "".join(json.dumps({"prompt": " ".join(pair)}) + "\n" for pair in pairs)
    )
    parameters = {
        "properties": {"word": {"type": "string"}},
        "required": ["word"],
        "type": "object",
    }
    function = {"name": "size", "description": "Measure a word.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]

    taught = etude.train(
        model=base,
        algorithm="sft",
        data=[example(p, tools) for p in pairs],
        steps=200,
        optimizer={"lr": 5e-3},
        rollout={"tasks_per_step": 2},
        out=tmp_path / "sft",
        quiet=True,
    )
    run = etude.train(
        model=taught,
        env=env,
        data=tasks,
        steps=3,
        out=tmp_path / "rl",
        quiet=True,
        rollout={"tasks_per_step": 2, "group_size": 4},
    )
    assert any(len(episode["branches"]) > 1 for episode in run.episodes(3))
    export = run.export(tmp_path / "export")
    recipe, given = recipe_of(None, export, env, tasks, None, {"eval": {"tasks": 4}})
    _, groups = run_evaluation(recipe, workload_of(recipe, given), quiet=True)  # as `etude eval`
    episodes = [episode.record() for group in groups for episode in group]
    assert len(episodes) == 4

    with listen() as listener:
        port = listener.getsockname()[1]
    serve = [f"{os.environ['ETUDE_VLLM']}/bin/python", "-m", ENTRY_POINT, "--model", export]
    serve += [
        "--served-model-name=trained",
        "--host=127.0.0.1",
        f"--port={port}",
        "--enforce-eager",
    ]
    serve += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    url, quiet = f"http://127.0.0.1:{port}", ENVIRONMENT | {"VLLM_CPU_KVCACHE_SPACE": "1"}
    quiet |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with running(
        *with_reaper([*map(str, serve), "--dtype=float32"]),
        ready=f"{url}/health",
        env=os.environ | quiet,
    ):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        for episode in episodes:
            turns = episode["turns"]
            assert len(turns) > 2 and turns[0]["tool_calls"]
            trained_on = [episode["branches"][turn["branch"]][: turn["start"]] for turn in turns]
            served = served_prompts(client, pairs[episode["task_id"]], episode["tools"])
            assert list(map(tokenizer.decode, served)) == list(map(tokenizer.decode, trained_on))
            assert served == trained_on
