"""In a real browser: figures that do not mislead, and a page that keeps the user's place."""

import csv

import pytest
from playwright.sync_api import expect

from etude.dashboard.report import write_report
from etude.runs.folder import RunFolder
from etude.system import files
from tests.browser import curves_of, follow, watched
from tests.dashboard.toys import SCRIPT
from tests.dashboard.written import episode, groups, steps_of, write_run

pytestmark = pytest.mark.xdist_group("browsing")
CODE = 'for i in range(3):\n    print("a\\n", i)'
MARKUP = '<a href="x">%{y}&amp;<b>'


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    call = {"function": {"name": "python", "arguments": {"code": CODE, "timeout": 5}}}
    coder = episode("coder", 0.9996, reply={"role": "assistant", "tool_calls": [call]})
    close = [episode("close", 0.33331, 1), episode("close", 0.33334, 1)]
    evals = [{"step": 2, "reward": 0.5, "reward_interval": [0.41, 0.59], "failed": 3, "missing": 1}]
    episodes = {1: groups(4, 32), 2: [coder, *close]}
    write_run(root / "main", steps_of([0.1, 0.2]), evals, episodes, {2: groups(2, 2)})
    write_run(root / "growing", steps_of([0.1] * 6), episodes={1: groups(10, 8)})
    write_run(root / "crashed", state="failed", error=f"No such file: {SCRIPT}")
    for i in range(12):
        data = {"train": f"hash{i}", "eval": "bbbb"}
        write_run(root / f"seed{i}", steps_of([0.5, 0.61231 + i / 1e5]), data=data)
    write_run(root / MARKUP, steps_of([0.3, 0.4]))
    for name, rewards in (("before", [1, 1, 0, 0, 0, 1]), ("after", [1, None, 1, 1, 1, 1])):
        played = [
            episode(f"t{i}", r, i, error=None if r is not None else "Timeout")
            for i, r in enumerate(rewards)
        ]
        failed = rewards.count(None)
        row = {"step": 0, "reward": rewards.count(1) / 6, "reward_interval": [0.2, 0.97]}
        row |= {"tasks": 6, "episodes": 6, "failed": failed, "missing": 0, "errors": failed}
        write_run(
            root / name, evals=[row], evaluated={0: played}, kind="evaluation", environment=name
        )
    return root


@pytest.fixture(scope="module")
def url(root, viewing):
    with viewing(root) as own:
        yield own


@pytest.fixture
def page(browser, url):
    with watched(browser, url, viewport={"width": 1280, "height": 600}) as own:
        own.goto(url)
        yield own


def row_of(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def test_scores_and_episodes_say_what_they_are(page, url):
    expect(row_of(page, "main")).to_contain_text(
        "0.53 failed1 missing0.41 to 0.59evaluation reward"
    )
    expect(row_of(page, "seed1")).to_contain_text("0.55616training reward")
    expect(row_of(page, "growing").locator(".health")).to_have_text("healthy")
    expect(row_of(page, "crashed")).to_contain_text(f"the run failedNo such file: {SCRIPT}")
    follow(page, "main")
    expect(page.locator(".score")).to_have_text(
        "Best evaluation reward, at step 2: 0.5 (95% interval 0.41 to 0.59)3 failed1 missing"
    )
    expect(page.locator(".evaluations tbody")).to_contain_text("0.41 to 0.59")

    page.goto(f"{url}/#episodes?run=main&kind=training")
    rewards = page.locator("tbody td:last-child")
    expect(rewards.first).to_have_text("0.33334")
    assert rewards.all_inner_texts()[1:4] == ["0.33331", "0.9996", "0.33333"]
    for _ in range(2):
        older = page.get_by_role("link", name="Older episodes")
        address = older.get_attribute("href")
        older.click()
        expect(page.locator(f'a[href="{address}"]')).to_have_count(0)
    expect(page.locator(".tally")).to_have_text("131 of 135 episodes match")
    with page.expect_download() as download:
        page.get_by_role("button", name="As CSV").click()
    assert download.value.suggested_filename == "main-episodes-kind-training.csv"
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        assert len(list(csv.DictReader(file))) == 131

    follow(page, "Reward")
    expect(rewards.first).to_have_text("0.9996")
    page.locator("a.preview").first.click()
    assert page.locator(".call pre").first.text_content() == CODE
    follow(page, "Its group")
    expect(page.locator("main")).to_contain_text("1 episode holds 2 messages")


def test_overlaid_runs_have_their_own_colours_and_names_after_a_failed_load(browser, url):
    with watched(browser, url) as page:
        page.route("**/plotly.js", lambda route: route.abort(), times=1)
        page.goto(url)
        for name in (*(f"seed{i}" for i in range(12)), MARKUP):
            page.get_by_label(f"Compare {name}", exact=True).check()
        page.route("**/plotly.js", lambda route: route.abort(), times=1)
        page.get_by_role("button", name="Compare").click()
        expect(page.locator(".differences tbody tr")).to_contain_text("data.trainhash0hash1")
        assert len(curves_of(page, "Reward in training")) == 13
        plot = page.locator(".plot").first
        assert len(set(plot.evaluate("node => node.data.map(trace => trace.line.color)"))) == 13
        plot.evaluate("node => Plotly.Fx.hover(node, {xval: 2})")
        for said in ("seed0: 0.61231", "seed11: 0.61242", f"{MARKUP}: 0.4"):
            expect(plot.locator(".hoverlayer")).to_contain_text(said)


def test_live_updates_and_back_keep_the_users_place(page, root):
    folder = RunFolder(root / "growing")
    page.get_by_label("Compare seed3").check()
    row_of(page, "main").get_by_role("link").scroll_into_view_if_needed()
    row_of(page, "main").locator(".small").first.select_text()
    scroll = page.evaluate("scrollY")
    files.append_line(folder.metrics_file, {"step": 7, "reward": 0.2})
    page.evaluate("refresh()")
    expect(row_of(page, "growing")).to_contain_text("7 / 10")
    assert scroll > 0 and page.evaluate("[scrollY, String(getSelection())]") == [scroll, "qa"]
    expect(page.get_by_label("Compare seed3")).to_be_checked()
    follow(page, "main")
    expect(page.locator("h1")).to_contain_text("main")
    page.go_back()
    expect(page.get_by_label("Compare seed3")).to_be_checked()
    assert page.evaluate("scrollY") == scroll

    follow(page, "growing")
    follow(page, "Episodes")
    expect(page.locator(".tally")).to_have_text("80 episodes")
    page.get_by_label("Words").fill("half typ")
    two = {"turns": [{"role": "agent"}, {"role": "critic"}]}
    folder.write_episodes(2, [episode("new", 1, **two)])
    page.evaluate("refresh()")
    expect(page.get_by_label("Role")).to_be_visible()
    expect(page.get_by_label("Words")).to_have_value("half typ")
    expect(page.get_by_label("Words")).to_be_focused()

    page.locator("tbody tr").nth(40).locator(".clip").first.select_text()
    place = page.evaluate("[scrollY, String(getSelection())]")
    folder.write_episodes(3, groups(10, 8))
    page.evaluate("refresh()")
    expect(page.locator(".tally")).to_contain_text("161 episodes")
    assert page.evaluate("[scrollY, String(getSelection())]") == place
    page.get_by_role("button", name="Show the newer episodes").click()
    expect(page.locator("tbody td").first).to_have_text("3")


def test_kept_evaluations_are_compared_task_by_task(page):
    expect(row_of(page, "after")).to_contain_text("1 failed0.2 to 0.97evaluation")
    expect(row_of(page, "after").locator(".health")).to_contain_text("errors in 17% of episodes")
    for name in ("before", "after"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".difference")).to_contain_text("+0.33395% interval -0.")
    expect(page.locator(".differences tbody tr")).to_have_text(["environmentbeforeafter"])
    expect(page.locator(".won td:first-child")).to_have_text(["t2", "t3", "t4"])
    page.locator(".lost").get_by_role("link").last.click()
    expect(page.locator("h1")).to_contain_text("Task t1")
    expect(page.locator(".warning")).to_have_text("Timeout")
    follow(page, "after")
    expect(page.locator(".score")).to_have_text(
        "Evaluation reward: 0.833 (95% interval 0.2 to 0.97)1 failed"
    )


CRAWL = """async () => {
  const [seen, dead] = [new Set(["#runs", "#compare?run=before&run=after"]), []];
  for (const address of seen) {
    const page = pageAt(address);
    try {
      const links = h("", [page.show(await page.load())]).querySelectorAll("a");
      for (const link of links) seen.add(link.getAttribute("href"));
    } catch (error) {
      dead.push(`${address}: ${error}`);
    }
  }
  return [[...seen], dead];
}"""


def test_every_link_of_a_report_leads_somewhere(browser, root, tmp_path):
    write_report(root, tmp_path / "report.html")
    with watched(browser, address := (tmp_path / "report.html").as_uri(), offline=True) as page:
        page.goto(f"{address}#episodes?run=main")
        expect(page.locator(".tally")).to_contain_text("a sample: 39 of the run's 135 episodes")
        seen, dead = page.evaluate(CRAWL)
        assert dead == [] and sum(own.startswith("#episode?") for own in seen) > 100
