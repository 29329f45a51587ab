"""The simulated customer: a script, or a model. Neither is shown a task's gold columns."""

import json
import re

from etude import Env, Message
from etude.envs.support.case import SupportCase
from etude.envs.support.reward import plain

ASKS = re.compile(r"\?|\b(please|provide|need|share|tell me|give me|let me know)\b", re.I)
OFFERS = re.compile(
    r"\b(confirm|go ahead|proceed|(shall|should) i|would you like|do you (want|wish|agree)"
    r"|are you sure|is (that|this) (ok|okay|all right|right|correct))\b",
    re.I,
)
REFUSES = re.compile(r"\b(cannot|can.t|unable|not (able|allowed|eligible|possible))\b", re.I)
CLOSES = re.compile(r"\b(good-?bye|bye|anything else)\b", re.I)


class ScriptedCustomer:
    """Answers by English keywords, and leaves after three messages that lead nowhere."""

    def __init__(self, case: SupportCase) -> None:
        self.case, self.unsaid = case, set(case.details)
        self.insisted, self.patience = False, 2

    async def reply(self, text: str) -> str | None:
        """The customer's next message, or None when they leave."""
        asks, closes = ASKS.search(text), CLOSES.search(text)
        named = [name for name in self.case.details if _names(text, name)]
        if asks and self.unsaid.intersection(named):
            return self._reveal(named)
        if asks and OFFERS.search(text) and not closes:
            return self.case.confirm
        if REFUSES.search(text) and not self.insisted:
            self.insisted = True
            return self.case.insist
        if closes or not self.patience:
            return None
        self.patience -= 1
        if asks and named:
            return self._reveal(named)
        if asks and self.unsaid:
            return f"I can tell you my {' or '.join(sorted(self.unsaid))}."
        return "All right."

    def _reveal(self, names: list[str]) -> str:
        self.unsaid.difference_update(names)
        return " ".join(f"The {name} is {self.case.details[name]}." for name in names)


PERSONA = """\
You are a customer in a chat with a support agent. Write only your next message, and keep it short.
You began with: {case.request}
Give each of these details only when you are asked for it, and invent no others: {details}
When you are asked to confirm, answer: {case.confirm}
The first time that you are refused, answer: {case.insist}
When the agent has finished, or has refused you twice, write only {leave}"""
LEAVE = "[LEAVE]"


class ModelCustomer:
    """The policy that plays the role `customer`. It is told what the script knows, and no more."""

    def __init__(self, case: SupportCase, env: Env) -> None:
        details = json.dumps(case.details, ensure_ascii=False)
        persona = PERSONA.format(case=case, details=details, leave=LEAVE)
        self.messages: list[Message] = [{"role": "system", "content": persona}]
        self.env, self.heard_goodbye = env, False

    async def reply(self, text: str) -> str | None:
        """The next message, or None on leaving or at a second goodbye: some models never leave."""
        closes = bool(CLOSES.search(text))
        if closes and self.heard_goodbye:
            return None
        self.heard_goodbye = closes
        self.messages.append({"role": "user", "content": text or "..."})
        reply = await self.env.ask("customer", self.messages, temperature=0.0)
        self.messages.append({"role": "assistant", "content": reply})
        # After "Yes. [LEAVE]" the agent must still have its turn to act.
        spoken = reply.replace(LEAVE, "").strip()
        if LEAVE in reply and (closes or not spoken):
            return None
        return spoken or "..."


def _names(text: str, detail: str) -> bool:
    """Whether the text has a word of the detail's name. Short ones, such as "of", do not count."""
    text_words, words = (set(plain(source.replace("-", "")).split()) for source in (text, detail))
    return bool(text_words & ({word for word in words if len(word) > 2} or words))
