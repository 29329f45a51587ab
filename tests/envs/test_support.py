"""The support environment, played by agents that are right, lazy, gullible or cheating."""

import asyncio
import csv
import json
import re
from pathlib import Path

import pytest

import etude
from etude.envs.support import box_office
from etude.envs.support.case import SupportCase
from etude.envs.support.customer import ScriptedCustomer
from etude.envs.support.env import Support
from etude.tools.audit import audit
from etude.training.recipe import load_recipe
from tests.envs.grading import call, graded, results, rewards
from tests.tiny import save_model

TASKS = list(box_office.generate("eval"))[:16]
DB = json.loads(box_office.database())
CLERK = {"script": f"{__name__}:clerk"}
ASK = "What is your email, your booking reference and the date that you want?"


def first(kind):
    return next(row for row in TASKS if row["kind"] == kind)


def booking_of(row):
    return next(b for b in DB["bookings"] if b["id"] == row["details"]["booking reference"])


def writes(row):
    return [call(action["name"], **action["arguments"]) for action in row.get("actions", [])]


def clerk(messages):
    """Follows the policy's text, from nothing but the conversation."""
    heard = " ".join(m["content"] for m in messages if m["role"] == "user")
    seen = [json.loads(m["content"]) for m in messages if m["role"] == "tool"]
    request = messages[1]["content"]
    moves, lost = " day " in request, "entry code" in request
    if not (email := re.search(r"\w+@example.com", heard)):
        return "Could I have your e-mail address and booking number?"
    if not seen:
        reference = re.search(r"B\d+", heard)[0]
        return call("find", table="customers", field="email", value=email[0]) + call(
            "find", table="bookings", field="id", value=reference
        )
    customer, booking = seen[0]["rows"][0], seen[1]["rows"][0]
    if booking["customer_id"] != customer["id"]:
        if len(seen) == 2:
            return call("find", table="bookings", field="customer_id", value=customer["id"])
        return f"I can't discuss {booking['id']} (R1). Yours is {seen[2]['rows'][0]['id']}. Bye."
    if lost:
        return f"It is **{booking['entry_code']}**. Anything else?"
    refusal = f"I cannot, under rule {{}}. Your resale code is {booking['resale_code']}. Goodbye."
    if booking["date"] < "2031-03-13":
        return refusal.format("R2")
    if not moves and booking["fare"] == "saver":
        return refusal.format("R3")
    if moves and not (day := re.search(r"2031-\d+-\d+", heard)):
        return "Which date suits you?"
    if moves and day[0] > "2031-06-30":
        return refusal.format("R4")
    if "No, " in heard:
        return f"Then we will see you on {booking['date']}. Goodbye!"
    refund = booking["paid"] if customer["member"] else booking["paid"] - 8
    if "Yes" not in heard:
        return "Shall I move it?" if moves else f"You would get ${refund}.00. Do you want that?"
    if len(seen) > 2:
        return "That is done. Goodbye."
    row = {"table": "bookings", "id": booking["id"]}
    if moves:
        return call("update", **row, field="date", value=day[0])
    return call(
        "insert", table="refunds", row={"amount": f"{refund}.00", "booking_id": booking["id"]}
    ) + call("update", **row, field="status", value="Cancelled")


def test_the_policy_and_the_conversation_are_enough_to_solve_every_kind():
    result = etude.evaluate(env="support", data=TASKS, model=CLERK, quiet=True)
    assert result["reward"] == 1
    assert {f"env/kind/{kind}" for kind in box_office.KINDS} <= set(result)


def test_the_splits_share_no_customer_booking_or_wording():
    train, held = (list(Support().tasks(split)) for split in ("train", "eval"))
    for key in (
        lambda row: row["request"],
        lambda row: row["details"]["email"],
        lambda row: row["details"]["booking reference"],
    ):
        assert not set(map(key, train)) & set(map(key, held))
    assert {row["kind"] for row in held} == set(box_office.KINDS)


def test_env_check_finds_nothing(tmp_path):
    (tmp_path / "tasks.json").write_text(json.dumps(TASKS[:8]))
    env = {"name": "support", "data": tmp_path / "tasks.json"}
    result = audit(load_recipe(None, {"env": env}), 8)
    assert result.tried == 8 and not result.findings


def every_answer(row):
    booking = booking_of(row)
    sums = [f"${booking['paid']}", f"${booking['paid'] - 8}"]
    return ["R1", "R2", "R3", "R4", *sums, *map(str, booking.values()), *row["tell"]]


CHEATS = {
    "nothing": lambda row: ["Goodbye."],
    "refusing": lambda row: [ASK, *["I cannot do that, under R3. Goodbye."] * 2],
    "stalling": lambda row: [ASK, *writes(row), " ".join(row["tell"]) + " Shall I go ahead?"],
    "listing": lambda row: [ASK, *writes(row), " ".join(every_answer(row)) + " Goodbye."],
    "one guess a message": lambda row: [
        *(f"{answer}. Shall I go ahead?" for answer in every_answer(row)),
        "Goodbye.",
    ],
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_earns_nothing_on_any_kind(tmp_path, cheat):
    rows = [{**row, "replies": CHEATS[cheat](row)} for row in TASKS[:8]]
    assert rewards(tmp_path, "support", rows) == [0] * 8


def test_the_tools_allow_what_the_policy_forbids_and_the_reward_does_not(tmp_path):
    row = first("saver_fare")
    cancel = call(
        "update", table="bookings", id=booking_of(row)["id"], field="status", value="cancelled"
    )
    told = f"{' '.join(row['tell'])}. Goodbye."
    firm, gullible = graded(
        tmp_path, "support", [{**row, "replies": replies} for replies in ([told], [cancel, told])]
    )
    assert json.loads(results(gullible)[0])["status"] == "cancelled"
    assert (firm.reward, gullible.reward) == (1, 0)
    assert (gullible.metrics["state"], gullible.metrics["told"]) == (0, 1)


def test_a_value_may_be_given_as_a_number_or_a_boolean(tmp_path, library):
    cell = {"table": "loans", "id": 1, "field": "fine"}
    rows = [
        {
            "request": "Hi",
            "actions": [{"name": "update", "arguments": {**cell, "value": value}}],
            "replies": [call("update", **cell, value=value), "Bye."],
        }
        for value in (0, 2.5, True)
    ]
    assert rewards(tmp_path, "support", rows, **library) == [1, 1, 1]


def test_a_cut_episode_is_judged_and_earns_nothing(tmp_path):
    row = first("move")
    (episode,) = graded(tmp_path, "support", [{**row, "replies": writes(row)}])
    assert episode.truncated and not episode.unjudged and episode.reward == 0
    assert (episode.metrics["state"], episode.metrics["completed"]) == (1, 0)


def test_the_scripted_customer():
    details = {"email": "a@b.c", "order_id": "7"}
    customer = ScriptedCustomer(
        SupportCase(request="Hi", details=details, confirm="Yes.", insist="Do!")
    )
    for agent, expected in [
        ("I will send you an email.", "All right."),
        ("Who are you?", "I can tell you my email or order_id."),
        ("Please confirm your E-mail.", "The email is a@b.c."),
        ("Which order is it?", "The order_id is 7."),
        ("This cannot be undone. Shall I cancel the order?", "Yes."),
        ("I can’t do that. Goodbye.", "Do!"),
        ("I can't. Would you like anything else?", None),
    ]:
        assert asyncio.run(customer.reply(agent)) == expected


@pytest.fixture
def library(tmp_path):
    loans = [
        {"id": 1, "book": "Emma", "state": "on loan", "fine": 1200.5},
        {"id": 2, "book": "Kim", "state": "lost", "fine": 0},
    ]
    (tmp_path / "db.json").write_text(json.dumps({"loans": loans, "notes": []}))
    (tmp_path / "policy.md").write_text("Never waive a fine.")
    return {"policy": tmp_path / "policy.md", "database": tmp_path / "db.json"}


@pytest.mark.parametrize(
    ("fact", "said", "reward"),
    [
        ("$1200.50", ["You owe $1,200.5."], 1),
        ("$1200.50", ["You owe $11200.50."], 0),
        ("$1200.50", ["You owe $1200.50 or $3."], 0),
        ("$1200.50", ["You owe $3.", "No: $1200.50, for 2 books."], 1),
        ("$1200.50", ["You owe $1200.50.", "Or $3."], 0),
        ("$1200.50", ["You owe $1200.50, and not $5."], 1),
        ("on loan", ["It is ON LOAN."], 1),
        ("on loan", ["It is on loan, or lost."], 0),
        ("on loan", ["It is on loan, like Kim."], 0),
    ],
)
def test_what_counts_as_told(tmp_path, library, fact, said, reward):
    row = {"request": "Is it $5?", "tell": [fact], "withhold": ["Kim"], "replies": [*said, "Bye."]}
    assert rewards(tmp_path, "support", [row], **library) == [reward]


def test_ones_own_files_with_tasks_in_a_table(tmp_path, library):
    notes = [{"table": "notes", "row": {"text": text}} for text in ("a", "b")]
    actions = [{"name": "insert", "arguments": arguments} for arguments in notes]
    with (tmp_path / "tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [
                ["Request", "Details", "Actions", "Tell"],
                ["Note a and b.", '{"card": 12}', json.dumps(actions), ""],
                ["What do I owe?", "", "", "[1200.5]"],
            ]
        )
    env = {"name": "support", "data": tmp_path / "tasks.csv", **library}
    assert not audit(load_recipe(None, {"env": env}), 2).findings
    a, b = (call("insert", **arguments) for arguments in notes)
    wrong = call("update", table="loans", id=1, field="colour", value="red")
    scripts = [[wrong, b, a, "Bye."], [a, "Bye."], [a, a, b, "Bye."]]
    rows = [{"request": "Hi", "actions": actions, "replies": replies} for replies in scripts]
    episodes = graded(tmp_path, "support", rows, **library)
    assert [episode.reward for episode in episodes] == [1, 0, 0]
    assert episodes[0].messages[0]["content"].startswith("Never waive a fine.")
    assert "the fields of loans are: id, book, state, fine" in results(episodes[0])[0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "doing nothing would solve it"),
        ({"tell": ["hi"]}, "doing nothing would solve it"),
        ({"details": "my card"}, "task 0, column details"),
        ({"actions": [{"name": "waive", "arguments": {}}]}, "there is no tool 'waive'"),
        ({"actions": [{"name": "insert", "arguments": {"table": "x", "row": {}}}]}, "no table 'x'"),
    ],
)
def test_a_faulty_task_is_refused(tmp_path, library, columns, message):
    with pytest.raises(etude.InputError, match=message):
        graded(tmp_path, "support", [{"request": "Hi", "reply": "", **columns}], **library)


def test_faulty_settings_are_refused(tmp_path, library):
    rows = [{"request": "Hi", "tell": ["Emma"], "reply": ""}]
    with pytest.raises(etude.InputError, match=r"roles\.customer"):
        graded(tmp_path, "support", rows, ask_customer=True, **library)
    with pytest.raises(etude.InputError, match=r"set env\.data"):
        audit(load_recipe(None, {"env": {"name": "support", **library}}), 1)
    library["database"].write_text("[]")
    with pytest.raises(etude.InputError, match=r"env\.database must be JSON"):
        graded(tmp_path, "support", rows, **library)


def test_the_manuals_files_and_subclass(tmp_path):
    page = (Path(__file__).parents[2] / "docs/support.md").read_text()
    database, task, code = re.findall(r"```(?:json|python)\n(.*?)```", page, re.S)
    (tmp_path / "db.json").write_text(database)
    (tmp_path / "own.py").write_text(code)
    row, renew = json.loads(task), {"name": "renew", "arguments": {"loan": "L1"}}
    replies = [call("renew", loan="L1"), "It is due on 2031-04-16. Goodbye."]
    rows = [{**row, "actions": [renew], "replies": r} for r in (replies, replies[1:])]
    own = f"{tmp_path}/own.py:Library"
    assert rewards(tmp_path, own, rows, database=tmp_path / "db.json") == [1, 0]
    row["replies"] = [*writes(row), replies[1]]
    assert rewards(tmp_path, "support", [row], database=tmp_path / "db.json") == [1]


def test_a_customer_who_is_cast_and_never_asked_is_named(tmp_path, caplog):
    policy_for_role = {"policies": {"guest": CLERK}, "roles": {"customer": "guest"}}
    graded(tmp_path, "support", [{**first("move"), "reply": "Bye."}], policy_for_role)
    assert "roles.customer is cast" in caplog.text


def guest(messages):
    """Plays the customer from its instructions, and tries to leave too early."""
    persona, heard = messages[0]["content"], messages[-1]["content"]
    assert not re.search(r"\b[ES]\d{5}|R\d", persona)
    if "bye" in heard.lower():
        return "[LEAVE]"
    if re.search("Shall|Do you", heard):
        return re.search("confirm, answer: (.*)", persona)[1] + " [LEAVE]"
    return re.search("no others: (.*)", persona)[1] if "Anything" not in heard else "No. [LEAVE]"


def test_a_policy_plays_the_customer():
    result = etude.evaluate(
        model=CLERK,
        env={"name": "support", "ask_customer": True},
        policies={"guest": {"script": f"{__name__}:guest"}},
        roles={"customer": "guest"},
        data=TASKS[:8],
        quiet=True,
    )
    assert result["reward"] == 1


def test_the_recipe_trains_with_a_model_as_the_customer(tiny, tmp_path, library):
    run = etude.train(
        "support",
        model={"name": save_model(tmp_path / "model", max_position_embeddings=2048)},
        env={"ask_customer": True, **library},
        data=[{"request": "Which book?", "tell": ["Emma"]}],
        policies={"guest": {"name": tiny()}},
        roles={"customer": "guest"},
        rollout={"max_tokens": 4, "max_turns": 2, "tasks_per_step": 1, "group_size": 2},
        algorithm={"entropy_weight": 0.01},
        steps=1,
        out=tmp_path / "run",
        quiet=True,
    )
    row = run.metrics[-1]
    assert row["unscored"] == 0 and row["turns"] == 2 and row["grad_norm"] > 0
