"""A verifiers task set with a tool and two weighted rewards."""

import verifiers.v1 as vf

__all__ = ["TallyTaskset"]


class Tools(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "tally"

    @vf.tool
    def double(self, number: int) -> int:
        """Twice the number."""
        return 2 * number


class TallyData(vf.TaskData):
    answer: str


class TallyTask(vf.Task[TallyData]):
    @vf.reward(weight=1.0)
    async def right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.answer)

    @vf.reward(weight=0.1)
    async def letters(self, trace: vf.Trace) -> float:
        return float(sum(map(str.isalpha, trace.last_reply)))


class TallyConfig(vf.TasksetConfig):
    count: int = 3
    tools: bool = False


class TallyTaskset(vf.Taskset[TallyTask, TallyConfig]):
    def load(self):
        for i in range(self.config.count):
            yield TallyTask(TallyData(prompt=f"Twice {i}?", answer=str(2 * i)), self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.ToolsetConfig())] if config.tools else []


if __name__ == "__main__":
    Tools.run()
