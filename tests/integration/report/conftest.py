import contextlib
import shutil

import pytest

from tests.helpers.browser import open_page, watching
from tests.helpers.replays import write_scripted_run


@pytest.fixture(scope="package")
def scripted_run(tiny, tmp_path_factory):
    return write_scripted_run(tmp_path_factory.mktemp("scripted"), tiny())


@pytest.fixture
def run(scripted_run, tmp_path):
    return shutil.copytree(scripted_run, tmp_path / "run")


@pytest.fixture(params=["file", "watch"])
def report(request, cli, browser, tmp_path):
    """Opens the report on a run. A test of what both do alike may take `from_file` alone."""

    @contextlib.contextmanager
    def open_report(run, **options):
        with contextlib.ExitStack() as stack:
            if request.param == "file":
                assert cli("replay", run, "--html", tmp_path / "report.html")[:2] == (0, "")
                url = (tmp_path / "report.html").as_uri()
            else:
                url = stack.enter_context(watching(run))
            page = stack.enter_context(open_page(browser, url, **options))
            page.locator("#overview").wait_for()
            yield page

    return open_report
