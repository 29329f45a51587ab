"""Training through the service, beside a local run.

python benchmarks/service_training.py memory     # one tenant, and eight
python benchmarks/service_training.py speed      # steps with random rewards
python benchmarks/service_training.py learning   # the calculator, both ways
"""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, pstdev

import psutil
from cluster_speed import Seeded, steps_of
from common import HERE, MODEL, print_row
from serving import Service

import etude
from etude.envs.calculator import Calculator

RANK, TASKS, GROUP, TOKENS = 16, 4, 8, 24
LORA = [f"model.lora_rank={RANK}"]


class Tenant:
    """The calculator recipe's GRPO, written as a user of Tinker would."""

    def __init__(self, service, name, env, seed=0):
        from tinker import ServiceClient, types

        self.types, self.env = types, env
        self.client = ServiceClient(base_url=service.url, api_key=service.user(name))
        self.training = self.client.create_lora_training_client(MODEL, RANK, seed=seed).result()
        self.tokenizer, self.random = self.training.get_tokenizer(), random.Random(seed)
        self.tasks = {
            split: [etude.Task(**row, row=row) for row in Calculator().tasks(split)]
            for split in ("train", "eval")
        }

    def play(self, tasks, count, temperature):
        """Each episode's tokens, their sampled log-probs (0 for a prompt's) and its reward."""
        sampler = self.training.save_weights_and_get_sampling_client().result()
        settings = self.types.SamplingParams(max_tokens=TOKENS, temperature=temperature)

        def ask(tokens, count):
            return sampler.sample(self.types.ModelInput.from_ints(tokens), count, settings)

        def finish(task, tokens, reply):
            env, logprobs = self.env(), [0.0] * len(tokens)
            messages = env.reset(task)
            for last in (False, True):
                tokens, logprobs = tokens + reply.tokens, logprobs + reply.logprobs
                text, cut = self.tokenizer.decode(reply.tokens, True), reply.stop_reason == "length"
                messages = [*messages, {"role": "assistant", "content": text}]
                step = env.step(etude.Action(text, messages=messages, truncated=cut))
                if step.done or last:
                    return tokens, logprobs, step.reward
                shown = f"\n<|im_start|>user\n{step.observation}<|im_end|>\n<|im_start|>assistant\n"
                more = self.tokenizer.encode(shown)
                tokens, logprobs = tokens + more, logprobs + [0.0] * len(more)
                (reply,) = ask(tokens, 1).result().sequences
            return None

        chats = [self.env().reset(task) for task in tasks]
        prompts = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        asked = [ask(prompt, count) for prompt in prompts]
        with ThreadPoolExecutor(len(tasks) * count) as pool:
            groups = [
                [pool.submit(finish, task, prompt, reply) for reply in first.result().sequences]
                for task, prompt, first in zip(tasks, prompts, asked, strict=True)
            ]
        return [[episode.result() for episode in group] for group in groups]

    def step(self, lr):
        started, data = time.perf_counter(), []
        for group in self.play(self.random.sample(self.tasks["train"], TASKS), GROUP, 1.0):
            rewards = [reward for *_, reward in group]
            for tokens, logprobs, reward in group if pstdev(rewards) else ():
                advantage = (reward - fmean(rewards)) / pstdev(rewards) / 500  # about its tokens
                inputs = {"target_tokens": tokens[1:], "logprobs": logprobs[1:]}
                inputs["advantages"] = [advantage * bool(own) for own in logprobs[1:]]
                data.append(self.types.Datum(self.types.ModelInput.from_ints(tokens[:-1]), inputs))
        waited, computed = time.perf_counter() - started, 0
        if data:
            passed = self.training.forward_backward(data, "ppo")
            adam = self.types.AdamParams(learning_rate=lr, beta2=0.999, eps=1e-8, grad_clip_norm=1)
            self.training.optim_step(adam).result()
            computed = passed.result().metrics["tokens_computed:sum"]
        seconds = time.perf_counter() - started
        return {"seconds": seconds, "learner_wait": waited, "tokens_computed": computed}

    def evaluate(self):
        return fmean(reward for ((*_, reward),) in self.play(self.tasks["eval"], 1, 0.0))


def on_the_client(service, **settings):
    job = etude.Client(service.url, service.key).submit("calculator", here=True, **settings)
    assert job.attach(quiet=True)["state"] == "finished", "".join(job.logs())
    return etude.Run(service.folder / "jobs" / job.id / "run")


def memory(folder):
    for count in (1, 8):
        with Service(folder / str(count)) as service:
            tenants = [Tenant(service, f"user{i}", Seeded, i) for i in range(count)]
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(lambda own: [own.step(1e-5) for _ in range(2)], tenants))
            pid = int(next(service.folder.glob("models/*/lock")).read_text())
            status = Path(f"/proc/{pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
            own = psutil.Process(service.process.pid).memory_info().rss / 1e9
            row = {"tenants": count, "model's peak GB": f"{peak:.2f}", "service's": f"{own:.2f}"}
            print_row(row, count == 1)


def by_tinker(folder, steps, seed):
    with Service(folder / f"tinker{seed}") as service:
        tenant = Tenant(service, "user", Seeded, seed)
        return [tenant.step(1e-7) for _ in range(steps + 1)][1:]


def print_means(way, rows, header):
    keys = ("seconds", "learner_wait", "tokens_computed")
    print_row({"way": way} | {k: f"{fmean(row[k] for row in rows):.2f}" for k in keys}, header)


def speed(folder, steps=3):
    def by_job(seed):
        own = {"env": f"{HERE}/cluster_speed.py:Seeded", "steps": steps + 1, "seed": seed}
        own |= {"optimizer": {"lr": 1e-7}, "eval": {"every": 0}, "model": {"lora_rank": RANK}}
        with Service(folder / f"job{seed}") as service:
            return on_the_client(service, **own).metrics[1:]

    ways = {"local": lambda seed: steps_of(steps, f"seed={seed}", *LORA)}
    ways |= {"Tinker": lambda seed: by_tinker(folder, steps, seed), "on the client": by_job}
    rows = {name: [] for name in ways}
    for seed in (0, 1):
        for name in list(ways)[:: -1 if seed else 1]:
            rows[name] += ways[name](seed)
    for i, (name, own) in enumerate(rows.items()):
        print_means(name, own, not i)


def learning(folder, steps=24):
    with Service(folder / "data", "idle_seconds=5") as service:
        before = (tenant := Tenant(service, "user", Calculator)).evaluate()
        for step in range(steps):
            tenant.step(3e-4 * (1 - 0.8 * step / steps))
        print_row(
            {"way": "Tinker", "before": f"{before:.3f}", "after": f"{tenant.evaluate():.3f}"}, True
        )
        first, *_, last = on_the_client(service, steps=steps, eval={"every": steps}).evals
        ends = {"before": f"{first['reward']:.3f}", "after": f"{last['reward']:.3f}"}
        print_row({"way": "on the client"} | ends, False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "speed", "learning"])
    with tempfile.TemporaryDirectory() as scratch:
        globals()[parser.parse_args().what](Path(scratch))
