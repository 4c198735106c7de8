"""Notebooks, in a real kernel."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect

import agentrl
from tests.helpers.browser import open_page
from tests.helpers.files import ROOT
from tests.helpers.replays import write_scripted_run


def execute(notebook, folder):
    NotebookClient(notebook, timeout=1800, resources={"metadata": {"path": str(folder)}}).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def test_the_tutorial_is_short_runs_as_written_and_the_model_learns(tmp_path):
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    code = [line for cell in notebook.cells if cell.cell_type == "code" for line in cell.source.splitlines() if line]
    assert len(code) < 30

    check = 'print(scores["accuracy"], scores["against"]["accuracy"]["p_value"])'
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    *_, training, _, [printed] = execute(notebook, tmp_path)
    accuracy, p_value = map(float, printed.text.split())
    assert accuracy > 0.5
    assert p_value < 0.05

    shown = [output.data["text/html"] for output in training if "text/html" in output.get("data", {})]
    assert shown[0].startswith('<progress value="5" max="5"')
    assert len([text for text in shown if re.search(r">train +\d ", text)]) == 5
    assert shown[-1].startswith("<iframe")
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


# The first cell's reward interrupts the kernel in step 3, as the notebook's stop button does.
INTERRUPTED = """
import os, signal, time, agentrl
from tests.helpers.library import toy_keywords

def stopping(episode):
    if os.path.exists("run/episodes/train-000002.jsonl") and not os.path.exists("stopped"):
        open("stopped", "w").close()
        os.kill(os.getpid(), signal.SIGINT)
        while True:  # until the run stops it
            time.sleep(0.05)

keywords = toy_keywords({model!r}, "run", reward={{"functions": [stopping]}})
{call}(**keywords)
"""


@pytest.mark.parametrize("call", ["agentrl.train", "await agentrl.train_async"])
def test_the_stop_button_saves_the_run_and_the_same_kernel_resumes_it(tiny, tmp_path, monkeypatch, call):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    sources = [INTERRUPTED.format(model=tiny(), call=call), 'print(*sorted(os.listdir("run/checkpoints")))']
    sources.append(f"run = {call}(**keywords, resume=True)")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    notebook.cells[0].metadata["tags"] = ["raises-exception"]

    stopped, [checkpoints], _ = execute(notebook, tmp_path)
    assert stopped[-1].ename in ("KeyboardInterrupt", "CancelledError")
    assert checkpoints.text.split()[-1] == "000002"
    assert [line["step"] for line in agentrl.Run(tmp_path / "run").metrics if line["phase"] == "train"] == [1, 2, 3]


@pytest.fixture
def run(tiny, tmp_path):
    return agentrl.Run(write_scripted_run(tmp_path, tiny()))


def test_a_displayed_run_shows_curves_and_episodes_and_leaves_the_page_alone(run, tmp_path, browser):
    (notebook := tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{run._repr_html_()}', encoding="utf-8")

    with open_page(browser, notebook.as_uri()) as page:
        report = page.frame_locator("iframe")
        expect(report.locator("svg").first).to_be_visible()
        last_row = report.locator("#rows tr").last
        episode_id = last_row.locator("td").first.inner_text()
        last_row.click()
        expect(report.locator("#episode-name")).to_have_text(episode_id)
        expect(report.locator(".score")).to_be_visible()
        report.locator("#leave").click()
        report.locator("#failures a").first.click()
        expect(report.locator("#rows")).to_be_visible()
        assert page.url == notebook.as_uri()
