"""Run folders with chosen contents, for what real runs would take too long to reach."""

from etude.runs.folder import RunFolder
from etude.system import files


def episode(task, reward, group=0, reply="Yes.", **more):
    asked = {"role": "user", "content": f"Question {task}?"}
    said = reply if isinstance(reply, dict) else {"role": "assistant", "content": reply}
    turn = {"role": "agent", "message": 1, "reward": reward or 0, "start": 0, "end": 1}
    turn["advantage"] = None if reward is None else -reward
    record = {"group": group, "task_id": task, "reward": reward, "messages": [asked, said]}
    return record | {"turns": [turn]} | more


def groups(count, size):
    """Rewards are 0, 1/3 and 2/3 in turn."""
    return [episode(i // size, i % 3 / 3, i // size) for i in range(count * size)]


def write_run(path, metrics=(), evals=(), episodes=None, evaluated=None, **about):
    """`episodes` and `evaluated` map a step to its records."""
    folder = RunFolder(path)
    path.mkdir(parents=True)
    folder.recipe_file.write_text('steps = 10\n[env]\nname = "qa"\n')
    files.write_lines(folder.metrics_file, metrics)
    files.write_lines(folder.evals_file, evals)
    for evaluation, steps in ((False, episodes), (True, evaluated)):
        for step, records in (steps or {}).items():
            folder.write_episodes(step, records, evaluation)
    usual = {"state": "finished", "kind": "language", "environment": "1"}
    folder.note(**usual | {"data": {"train": "aaaa", "eval": "bbbb"}} | about)
    return folder


def steps_of(rewards):
    return [{"step": step, "reward": reward} for step, reward in enumerate(rewards, 1)]
