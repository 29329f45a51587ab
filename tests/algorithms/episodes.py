from etude.algorithms.groups import traces_of
from etude.core.episode import Episode, Turn


def episode(*turn_rewards, size=1):
    """One turn of `size` tokens for each reward. None leaves it unscored."""
    total = None if None in turn_rewards else sum(turn_rewards)
    made, tokens = Episode(0, {"agent": total}), [7]
    for reward in turn_rewards:
        turn = Turn("agent", "default", "", "stop", logprobs=[-1.0] * size, reward=reward or 0.0)
        turn.versions = [0] * size
        made.add_turn(turn, [*tokens, 8], [9] * size)
        tokens = made.branches[0]
    return made


def traces(groups, config):
    return [traces_of(group, "agent", config) for group in groups]
