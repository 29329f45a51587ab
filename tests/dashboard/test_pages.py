"""Each page, in a real browser, over runs that really trained."""

import csv
import math
import shutil

import pytest
from playwright.sync_api import expect

import etude
from etude import control
from etude.dashboard.report import write_report
from tests.browser import curves_of, follow, watched
from tests.control.toys import QUICK, Legs
from tests.dashboard.toys import SCRIPT, TASKS, train
from tests.dashboard.written import steps_of, write_run


@pytest.fixture(scope="module")
def url(runs, viewing):
    with viewing(runs) as own:
        yield own


@pytest.fixture
def page(browser, url):
    with watched(browser, url) as own:
        own.goto(url)
        yield own


def test_the_list_a_runs_curves_and_two_runs_overlaid(page, runs):
    run = etude.Run(runs / "slow")
    row = page.get_by_role("row").filter(has_text="slow")
    expect(row).to_contain_text("finished")
    expect(row).to_contain_text("evaluation reward")
    expect(row).to_contain_text(f"{max(own['reward'] for own in run.evals[1:]):.3g}")
    follow(page, "slow")
    trained, low, high, scored = curves_of(page, "Reward")
    assert trained == pytest.approx([own["reward"] for own in run.metrics])
    assert scored == pytest.approx([own["reward"] for own in run.evals])
    assert [low[0], high[0]] == pytest.approx(run.evals[0]["reward_interval"])
    parts = curves_of(page, "Tokens a step")
    assert list(map(sum, zip(*parts, strict=True))) == [own["tokens_flat"] for own in run.metrics]
    assert sum(own[0] for own in curves_of(page, "Seconds a step")) == pytest.approx(
        run.metrics[0]["seconds"], rel=1e-4
    )
    assert curves_of(page, "env/<i>own</i>")
    follow(page, "Recipe")
    expect(page.get_by_role("row").filter(has_text="rollout.group_size")).to_contain_text("4")

    follow(page, "Etude")
    for name in ("slow", "lab/fast"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".differences tbody tr")).to_have_text(["steps63", "optimizer.lr0.010.03"])
    assert list(map(len, curves_of(page, "Reward in training"))) == [6, 3]


def test_a_control_run(page):
    follow(page, "cart")
    assert len(curves_of(page, "KL")[0]) == 3
    expect(page.get_by_role("link", name="Episodes")).to_have_count(0)


@pytest.mark.slow
def test_each_evaluations_video_plays_and_a_report_holds_the_last(browser, viewing, tmp_path):
    tables = QUICK | {"eval": {"every": 1}}
    control.train(env=Legs, steps=2, out=tmp_path / "runs/legs", **tables)
    (tmp_path / "runs/legs/videos/step-000001.webp").write_text("<svg onload=alert(1)>")
    with viewing(tmp_path / "runs") as url, watched(browser, url) as page:
        page.goto(f"{url}#run?run=legs")
        for step in (2, 0):
            expect(page.get_by_alt_text(f"at step {step}")).to_have_js_property("naturalWidth", 8)
            page.get_by_label("Evaluation", exact=True).select_option("0")
        page.get_by_label("Evaluation", exact=True).select_option("1")
        expect(page.locator(".video")).to_contain_text("is damaged")
    write_report(tmp_path / "runs", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("data:image/webp;base64,UklGR") == 1


def test_an_episode_with_script_tags_is_found_and_read_as_text(page, runs):
    follow(page, "slow")
    follow(page, "Episodes")
    page.get_by_label("Words").fill("<script>alert(1)")
    page.get_by_label("Step").fill("2")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody tr")).to_have_count(4)
    with page.expect_download() as download:
        page.get_by_role("button", name="As CSV").click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        assert [row["text"][:10] for row in csv.DictReader(file)] == ["user: =1+1"] * 4

    page.locator("a.preview").first.click()
    episode = [e for e in etude.Run(runs / "slow").episodes(2) if e["task_id"] == TASKS[0]["id"]][
        -1
    ]
    expect(page.locator("h1")).to_contain_text("Task <b>bold</b>")
    expect(page.locator(".message .body").first).to_have_text(f"=1+1 {SCRIPT}")
    expect(page.locator(".call")).to_have_text('add({"a": 1})')
    expect(page.locator(".own .who").first).to_contain_text(
        f"reward {episode['turns'][0]['reward']:.3g}"
    )
    expect(page.locator("main script, main img, main b")).to_have_count(0)

    follow(page, "Tokens")
    logprobs = [own for turn in episode["turns"] for own in turn["logprobs"]]
    expect(page.locator(".trained .token")).to_have_count(len(logprobs))
    titles = page.locator(".token").evaluate_all("nodes => nodes.map(node => node.title)")
    assert [float(t.split()[1]) for t in titles] == pytest.approx(
        list(map(math.exp, logprobs)), rel=0.05
    )

    follow(page, "Its group")
    expect(page.locator(".ends a")).to_have_count(4)
    expect(page.locator(".segment").first).to_contain_text("4 episodes")
    assert page.locator(".segment b.up").count() and page.locator(".segment b.down").count()

    follow(page, "Before and after")
    expect(page.locator("select")).to_have_count(2)
    assert [own.input_value() for own in page.locator("select").all()] == ["1-0", "6-0"]
    expect(page.locator(".conversation")).to_have_count(2)


def test_images_roles_and_skills(page, url):
    page.goto(f"{url}/#episode?run=pictures&step=1&evaluation=0&line=0")
    expect(page.locator("main img")).to_have_js_property("naturalWidth", 32)

    page.goto(f"{url}/#episodes?run=duel&role=bob")
    page.locator("a.preview").first.click()
    for role, other in (("ann", "bob"), ("bob", "ann")):
        view = page.locator("section").filter(has=page.get_by_role("heading", name=role))
        expect(view).to_contain_text(f"secret of {role}")
        expect(view).not_to_contain_text(f"secret of {other}")
    page.get_by_role("heading", name="ann").get_by_role("link", name="tree").click()
    expect(page.locator(".segment").first).to_contain_text("secret of ann")
    page.go_back()
    follow(page, "Its group")
    expect(page.locator(".segment").first).to_contain_text("secret of bob")
    page.goto(f"{url}/#episodes?run=duel&role=bob")
    follow(page, "tree")
    expect(page.locator(".segment").first).to_contain_text("secret of bob")

    follow(page, "Etude")
    follow(page, "skills")
    assert curves_of(page, "Skills after each edit") == [[1, 1, 2, 1]]
    expect(page.locator(".edit h3")).to_have_text(
        ["olddelete", "oldinsert", "teaupdate", "teainsert"]
    )
    expect(page.locator(".edit").nth(2).locator(".added")).to_have_text(f"+{SCRIPT}")


def test_a_page_follows_a_run_as_it_trains_and_shows_its_health(browser, viewing, tiny, tmp_path):
    own = {"env": lambda reply: 0, "data": TASKS}
    with viewing(tmp_path) as url, watched(browser, url) as page:
        page.goto(url)
        expect(page.locator(".empty")).to_contain_text("no run")
        train(tmp_path / "flat", tiny(), steps=2, **own)
        follow(page, "flat")
        assert curves_of(page, "Reward") == [[0, 0]]
        train(tmp_path / "flat", tiny(), steps=5, **own)
        expect(page.locator(".warning").last).to_contain_text("nothing to learn from")
        expect(page.locator(".health")).to_contain_text("groups without signal (try algorithm.")
        page.wait_for_function("() => document.querySelector('.plot').data[0].y.length === 5")

        with (tmp_path / "flat/metrics.jsonl").open("a") as file:
            file.write('{"step": 6, "rew')
        (tmp_path / "flat/run.json").write_text("{")
        expect(page.locator("main .note")).to_contain_text(["is unfinished", "run.json is damaged"])
        assert curves_of(page, "Reward") == [[0] * 5]


def test_a_report_is_one_file_that_needs_nothing_else(browser, runs, cli, tmp_path):
    cli("view", shutil.copytree(runs, tmp_path / "copy"), "--export", "report.html")
    shutil.rmtree(tmp_path / "copy")
    with watched(browser, address := (tmp_path / "report.html").as_uri(), offline=True) as page:
        page.goto(address)
        follow(page, "slow")
        assert len(curves_of(page, "Reward")[0]) == 6
        follow(page, "Episodes")
        page.locator("a.preview").filter(has_text="alert(1)").first.click()
        expect(page.locator(".message .body").first).to_have_text(f"=1+1 {SCRIPT}")
        follow(page, "Its group")
        follow(page, "Before and after")
        expect(page.locator(".conversation")).to_have_count(2)
        page.goto(f"{address}#episodes?run=pictures")
        page.locator("a.preview").first.click()
        expect(page.locator("main img")).to_have_js_property("naturalWidth", 32)
    (tmp_path / "notes.html").write_text("Mine.")
    assert "is not a report" in cli("view", runs, "--export", "notes.html", status=2).stderr


@pytest.mark.slow
def test_self_play_is_shown_by_its_rating_and_by_seat(browser, viewing, tmp_path):
    won = {"against/random/first/win_rate": 0.9, "against/random/second/win_rate": 0.6}
    evals = [
        {"step": step, "reward": -step, "rating": rating, "rating_interval": [rating - 9, 400]}
        | won
        for step, rating in enumerate([0, 300, 200])
    ]
    write_run(tmp_path / "rated", steps_of([0, 0]), evals)
    with viewing(tmp_path) as url, watched(browser, url) as page:
        page.goto(url)
        follow(page, "rated")
        expect(page.locator(".score")).to_contain_text("Best evaluation rating, at step 1: 300")
        curves = curves_of(page, "Rating, in Elo points above the start")
        assert curves == [[-9, 291, 191], [400] * 3, [0, 300, 200]]
        assert curves_of(page, "Games won against random") == [[0.9] * 3, [0.6] * 3]


@pytest.mark.slow
def test_a_curator_is_shown_by_its_success_and_self_play_gets_no_verdict(
    browser, viewing, tmp_path
):
    rows = [
        {"step": step, "reward": step, "env/success": success, "env/executor_steps": 2}
        for step, success in ((1, 0.75), (2, 0.25))
    ]
    write_run(tmp_path / "curator", rows, rows)
    for name, reward in (("low", 0), ("high", 1)):
        row = {"step": 1, "reward": reward, "reward_interval": [reward, reward + 0.1], "rivalry": 1}
        write_run(tmp_path / name, steps_of([0]), [row | {"episodes": 99, "tasks": 99}])
    with viewing(tmp_path) as url, watched(browser, url) as page:
        page.goto(url)
        follow(page, "curator")
        expect(page.locator(".score")).to_contain_text("env/success, at step 1: 0.75")
        assert curves_of(page, "Success") == [[0.75, 0.25]] * 2
        assert curves_of(page, "Reward") == [[1, 2]] * 2
        page.goto(f"{url}#compare?run=low&run=high")
        expect(page.locator("main")).to_contain_text("B is higher.")
        expect(page.locator("main")).to_contain_text("does not say which run is stronger")
