"""The service's pages, in a real browser."""

import httpx
from playwright.sync_api import expect

import etude
from tests.browser import chromium, curves_of, follow, watched
from tests.service.running import reaches
from tests.service.test_jobs import QA


def test_sign_in_the_queue_a_log_cancel_and_resume(service):
    key = service.user(cpus=1)
    client = etude.Client(service.url, key)
    first = client.submit(name="<b>first</b>", steps=100_000, **QA)
    reaches(first, "running")
    second = client.submit(name="second", steps=2, **QA)
    with chromium() as browser, watched(browser, service.url) as page:
        page.goto(f"{service.url}/#jobs")
        for tried in ("wrong", key):
            page.get_by_label("Key").fill(tried)
            page.get_by_role("button", name="Sign in").click()
            if tried != key:
                expect(page.get_by_role("alert")).to_contain_text("wrong or revoked")
        one, two = (page.get_by_role("row").filter(has_text=job.id) for job in (first, second))
        expect(one).to_contain_text("<b>first</b>")
        expect(two).to_contain_text(reaches(second, "queued")["reason"])
        expect(page.locator(".gauge").first).to_contain_text("of 8")
        expect(page.locator("header")).to_contain_text(reaches(first, "running")["user"])
        expect(page.locator("main")).not_to_contain_text("1 CPUs")
        posted = []
        page.on("request", lambda sent: sent.method == "POST" and posted.append(sent.url))
        two.get_by_role("button", name="Cancel").click()
        expect(two).to_contain_text("cancelled")
        page.mouse.down(click_count=2)  # a double click's second half, after the page has changed
        page.mouse.up(click_count=2)
        one.get_by_role("button", name="Cancel").click()
        two.get_by_role("button", name="Resume").dblclick()
        follow(page, "second")
        expect(page.locator(".log")).to_contain_text("step 2/2")
        follow(page, "Its curves and episodes →")
        assert len(curves_of(page, "Reward")[0]) == 2
        assert [url.rstrip("?").split("/")[-1] for url in posted] == ["cancel", "cancel", "resume"]

        scored = client.submit(kind="eval", name="scored", **QA)
        broken = client.submit(name="broken", steps=100_000, memory_gb=0.01, **QA)
        page.goto(f"{service.url}/#job?id={scored.id}")
        reaches(scored, "finished")
        expect(page.locator(".score")).to_contain_text("Evaluation reward: 0 (95% interval 0 to")
        follow(page, "Its figures and episodes →")
        expect(page.locator(".score")).to_contain_text("Evaluation reward: 0 (95% interval 0 to")
        page.goto(f"{service.url}/#compare?run={scored.id}&run={scored.id}")
        expect(page.locator("main")).to_contain_text("Paired on")
        page.goto(f"{service.url}/#job?id={broken.id}")
        expect(page.locator(".warning.bad")).to_contain_text(reaches(broken, "failed")["reason"])
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Key")).to_be_visible()

    asked = f"/view/api/run?run={second.id}"
    assert httpx.get(service.url + asked, trust_env=False).status_code == 401
    with service.http(service.user()) as other, service.http() as admin:
        assert other.get("/view/api/home").json()["runs"] == []
        assert (other.get(asked).status_code, admin.get(asked).status_code) == (404, 200)
