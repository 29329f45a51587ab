"""A first-price sealed-bid auction among three bidders, each of whom knows only its own value.

python examples/blank_model.py runs/blank
etude train examples/auction.toml

The highest bid wins, and earns its value less the bid. In equilibrium each bids two thirds of its
value. A bidder is shown only that number: give a model that can read the rules in
`env.system_prompt`.
"""

import random

import etude

VALUES = range(0, 16, 3)
BIDS = [str(bid) for bid in range(16)]


class Auction(etude.Env):
    roles = ("a", "b", "c")

    def tasks(self, split):
        rng = random.Random(split)
        for i in range(20_000 if split == "train" else 600):
            yield {"lot": f"{split}-{i}", "values": rng.choices(VALUES, k=len(self.roles))}

    def reset(self, task):
        self.values = dict(zip(self.roles, task["values"], strict=True))
        private = {role: str(value) for role, value in self.values.items()}
        return etude.Step(observations=private, next_role=self.roles, choice=BIDS)

    def step(self, action):
        # A script or a person is not held to the choice. What is no bid counts as 0.
        texts = {role: one.text.strip() for role, one in action.together.items()}
        bids = {role: int(text) if text in BIDS else 0 for role, text in texts.items()}
        price = max(bids.values())
        winners = [role for role in bids if bids[role] == price]  # a tie shares the lot
        profits = {role: (self.values[role] - price) / len(winners) for role in winners}
        distance = sum(abs(bids[role] - 2 * self.values[role] / 3) for role in bids) / len(bids)
        return etude.Step(
            rewards=profits, done=True, metrics={"distance": distance, "price": price}
        )
