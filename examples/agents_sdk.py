"""An agent written with the OpenAI Agents SDK (`pip install openai-agents`), trained as it is.

etude train examples/agents_sdk.py:agent env.data=examples/capitals.csv
"""

import csv
from pathlib import Path

import agents

import etude

agents.set_tracing_disabled(True)  # or each episode would be uploaded to OpenAI

with Path(__file__).with_name("capitals.csv").open(encoding="utf-8") as file:
    FACTS = list(csv.reader(file))


@agents.function_tool(strict_mode=False)
def look_up(country: str) -> str:
    """Find a country's capital."""
    found = (capital for question, capital in FACTS[1:] if country and country in question)
    return next(found, "Not known.")


async def agent(task: etude.Task, episode: etude.LiveEpisode) -> float:
    geographer = agents.Agent(
        name="Geographer",
        instructions="Give only the city's name.",
        tools=[look_up],
        model=agents.OpenAIChatCompletionsModel(episode.model, episode.client()),
    )
    try:
        result = await agents.Runner.run(geographer, task.prompt, max_turns=3)
    except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
        return 0.0  # the model's own failure must earn a reward, or it would not be learned from
    return float((result.final_output or "").strip(" .\n") == task.answer)
