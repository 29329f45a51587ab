"""The built-in calculator, as an agent that talks to an OpenAI client.

etude train calculator env.name=examples/openai_agent.py:agent
"""

from openai import AsyncOpenAI

import etude
from etude.envs.calculator import ANSWER, OPENING, Calculator, calculate


async def agent(task: etude.Task, episode: etude.LiveEpisode) -> float:
    client: AsyncOpenAI = episode.client()
    messages = [{"role": role, "content": text} for role, text in OPENING] + task.messages
    for _ in range(2):
        response = await client.chat.completions.create(model=episode.model, messages=messages)
        reply, finish = response.choices[0].message.content, response.choices[0].finish_reason
        if finish == "length" or not (result := calculate(reply)):
            return float([found.strip() for found in ANSWER.findall(reply)] == [str(task.answer)])
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": result}]
    return 0.0


agent.tasks = Calculator().tasks
