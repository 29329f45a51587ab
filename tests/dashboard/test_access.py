import os
import subprocess
import sys

import httpx
import pytest
from starlette.testclient import TestClient

from etude.dashboard.access import OwnUserOnly
from etude.dashboard.viewer import make_app

FETCH = """import os, sys, encodings.idna, http.client
connection = http.client.HTTPConnection(sys.argv[1])
os.setuid(65534)
connection.request("GET", "/view/api/home")
print(connection.getresponse().status)"""


@pytest.mark.skipif(os.getuid() != 0, reason="only root can connect as another user")
def test_another_user_of_the_machine_is_refused(viewing, tmp_path):
    with viewing(tmp_path) as url:
        assert httpx.get(url, trust_env=False, follow_redirects=True).status_code == 200
        host = httpx.URL(url).netloc.decode()
        assert subprocess.check_output([sys.executable, "-c", FETCH, host], text=True) == "403\n"


def test_where_the_system_names_no_user_the_key_lets_a_browser_in(tmp_path):
    app = make_app(tmp_path)
    app.add_middleware(OwnUserOnly, key="right", port=1)
    browser = TestClient(app, base_url="http://127.0.0.1")
    assert browser.get("/?key=wrong").status_code == 403
    assert browser.get("/?key=right").status_code == 200
    assert browser.get("/view/api/home").status_code == 200
