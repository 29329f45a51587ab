"""The rollout machine: chat rendering, tools, roles and groups."""
