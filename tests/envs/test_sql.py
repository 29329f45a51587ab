import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

import etude
from etude.envs import sql_tasks
from tests.envs.grading import call, graded, read_rows, results, rewards


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "my db?.sqlite")) as connection:
        connection.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (2), (1), (1);")
    return path


def score(database, gold, reply, **settings):
    row = {"question": "Which?", "sql": gold, "reply": reply}
    return rewards(database.parent, "sql", [row], database=database, **settings)[0]


@pytest.mark.parametrize(
    ("gold", "reply", "reward"),
    [
        ("SELECT DISTINCT x FROM t", "SELECT x FROM t", 0),
        ("SELECT x FROM t", "SELECT DISTINCT x FROM t", 0),
        ("SELECT x FROM t", "```sql\nSELECT x AS y FROM t ORDER BY x;\n```", 1),
        ("SELECT x FROM t ORDER BY x", "SELECT x FROM t", 0),
        ("SELECT x FROM (SELECT x FROM t ORDER BY x) WHERE 'order by' != ''", "SELECT x FROM t", 1),
        ("SELECT SUM(x) FROM t", "```sql\nSELECT 1\n```\nNo:\n```SQL SELECT TOTAL(x) FROM t```", 1),
        ("SELECT SUM(x) FROM t", "<sql>SELECT '4'</sql>", 0),
        ("SELECT x FROM t", "SELECT x FROM t WHERE 0", 0),
        ("SELECT x FROM t", "I do not know.", 0),
        ("SELECT x FROM t", "", 0),
        ("SELECT x FROM t", "SELECT 1; SELECT x FROM t", 0),
        ("SELECT x FROM t WHERE 0", "SELECT x FROM t WHERE 0", None),
        ("SELECT y FROM t", "SELECT 1", None),
        ("SELECT 1", "```sqlite3\n-- so\nSELECT 1\n```\nIt gives:\n```\n1\n```", 1),
        ("SELECT 1", "```SELECT\n1\n```", 1),
        ("SELECT 1", "Use `SELECT 1`.", 1),
        ("SELECT 1", "SELECT 1\n```\nThat is all.", 1),
        ("SELECT value FROM json_each('[\"x\"]')", "SELECT name FROM pragma_table_info('t')", 1),
        ("SELECT rowid FROM t ORDER BY x", "VALUES (3), (2), (1)", 1),
        ("SELECT rowid FROM t ORDER BY x", "VALUES (2), (1), (3)", 0),
        ("SELECT x, COUNT(*) + 5 FROM t GROUP BY x ORDER BY x", "VALUES (7, 1), (6, 2)", 1),
        ("SELECT x, COUNT(*) + 5 FROM t GROUP BY x ORDER BY x", "VALUES (6, 2), (7, 1)", 0),
        ("VALUES (1, 2, 'a'), (2, 1, 'b')", "VALUES ('a', 2, 1), ('b', 1, 2)", 1),
        ("VALUES (1, 2), (3, 4)", "VALUES (2, 1), (3, 4)", 0),
        ("VALUES (1, 2)", "VALUES (2, 1, 1)", 0),
    ],
)
def test_verdicts(database, gold, reply, reward):
    assert score(database, gold, reply) == reward


def test_sets_are_a_named_option(database):
    assert score(database, "SELECT DISTINCT x FROM t", "SELECT x FROM t", compare="set") == 1


def test_a_limit_leaves_the_last_query_as_the_answer(database):
    right, wrong = (call("query", sql=f"SELECT {n}") for n in (3, 4))
    row = {"question": "How many?", "sql": "SELECT COUNT(*) FROM t"}
    rows = [row | {"replies": replies} for replies in ([wrong, right], [right, wrong])]
    assert rewards(database.parent, "sql", rows, database=database) == [1, 0]


def test_a_gold_query_with_no_rows_is_left_out_of_a_score(database, tiny):
    rows = [{"question": f"Which {n}?", "sql": f"SELECT x FROM t WHERE x = {n}"} for n in (1, 9)]
    env = {"name": "sql", "database": database, "tool": False}
    scores = etude.evaluate(model=tiny(), env=env, data=rows, rollout={"max_tokens": 2}, quiet=True)
    assert (scores["missing"], scores["failed"]) == (1, 0)


def test_the_comparer_serves_other_databases():
    assert etude.same_rows([(Decimal("0.30"), None), (2, "a")], [[2.0, "a"], [0.1 + 0.2, None]])
    assert not etude.same_rows([(1e-12,)], [(2e-12,)]) and not etude.same_rows([(1, 2)], [(2, 1)])
    assert not etude.same_rows([(10**15,)], [(10**15 + 1,)])
    assert etude.orders_rows("select a from t union select b from u ORDER\nBY 1")
    assert not etude.orders_rows("SELECT rank() OVER (ORDER BY a) FROM t -- order by a")


def test_exploring_changes_nothing_and_always_ends(database):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"
    queries = [
        "PRAGMA table_info(t)",
        endless.format("i"),
        endless.format("COUNT(*)"),
        "DELETE FROM t",
        "PRAGMA query_only = OFF",
        f"ATTACH '{database.parent}/new' AS other",
        f"VACUUM INTO '{database.parent}/new'",
        "SELECT zeroblob(2000000000)",
    ]
    before, replies = database.read_bytes(), [*(call("query", sql=q) for q in queries), "SELECT 3"]
    row = {"question": "How many?", "sql": "SELECT COUNT(*) FROM t", "replies": replies}
    (episode,) = graded(database.parent, "sql", [row], database=database, query_seconds=0.3)
    columns, many, slow, *refused = results(episode)
    assert "0 | x" in columns and many.endswith("20\n[more rows]") and "took over 0.3 s" in slow
    assert all(text.startswith("Error") for text in refused) and episode.reward == 1
    assert database.read_bytes() == before and not (database.parent / "new").exists()
    assert "CREATE TABLE t (x);" in episode.messages[0]["content"]


def test_slow_queries_earn_zero_and_cost_the_others_nothing(database):
    stuck = "SELECT ltrim(printf('%.*c', 900000, 'a'), printf('%.*c', 90000, 'b') || 'a')"
    rows = [{"query": "One?", "sql": "SELECT 1", "reply": r} for r in [stuck] * 12 + ["SELECT 1"]]
    found = rewards(
        database.parent,
        "sql",
        rows,
        {"rollout": {"timeout": 1}},
        database=database,
        query_seconds=0.3,
    )
    assert found == [0] * 12 + [1]


def test_a_database_that_is_missing_or_is_none_is_refused(tmp_path):
    row = {"question": "Which?", "query": "SELECT 1", "db_id": "shop", "reply": ""}
    (tmp_path / "text").write_text("not a database, though long enough to be looked at as one")
    for settings, cause in (
        ({}, "set env.databases"),
        ({"databases": tmp_path}, "task 0 needs .*shop/shop.sqlite"),
        ({"database": tmp_path / "text"}, "is not a SQLite database"),
    ):
        with pytest.raises(etude.InputError, match=cause):
            graded(tmp_path, "sql", [row], **settings)


def test_a_path_in_a_recipe_is_relative_to_the_recipe(database, tiny, monkeypatch):
    (database.parent / "rows.csv").write_text("question,sql\nAll?,SELECT x FROM t\n")
    (recipe := database.parent / "r.toml").write_text(
        f"env = {{name = 'sql', data = 'rows.csv', database = '{database.name}', tool = false}}"
    )
    monkeypatch.chdir(database.parent.parent)
    settings = {"model": tiny(), "rollout": {"max_tokens": 2}, "out": database.parent / "run"}
    etude.train(recipe, steps=1, **settings)
    assert [row["unscored"] for row in etude.train(recipe, steps=2, **settings).metrics] == [0, 0]


def test_spiders_gold_queries_score_unless_they_return_nothing(tmp_path, real_data):
    rows = read_rows(real_data / "spider_dev/dev.jsonl")
    answered = [row | {"reply": f"```sql\n{row['query']}\n```"} for row in rows]
    found = rewards(tmp_path, "sql", answered, databases=real_data / "spider_dev/database")
    assert found == [1 if row["gold_row_count"] else None for row in rows]


def test_generated_tasks_have_answers_and_unseen_tables(tmp_path):
    train, held = (list(sql_tasks.generate(split)) for split in ("train", "eval"))
    assert set(rewards(tmp_path, "sql", [row | {"reply": row["query"]} for row in held])) == {1}
    tables = [{row["database_sql"].split()[2] for row in rows} for rows in (train, held)]
    assert not tables[0] & tables[1]
