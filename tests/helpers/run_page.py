"""Steps and checks on the report of one run, in a browser."""

import pytest
from playwright.sync_api import expect

from tests.helpers.files import read_lines, write_rows

from_file = pytest.mark.parametrize("report", ["file"], indirect=True)


def open_episode(page, episode_id):
    page.locator(f'#rows tr[data-key="{episode_id}"]').click()
    expect_episode(page, episode_id)


def expect_episode(page, name):
    expect(page.locator("#episode-name")).to_have_text(name)
    expect(page.locator("#episode .score").first).to_be_visible()


def open_tree(page):
    page.get_by_role("button", name="The group's tree").click()
    page.locator(".end.chosen").first.wait_for()


def expect_rows(page, *episode_ids):
    expect(page.locator("#rows td:first-child")).to_have_text(list(episode_ids))


def cells(page, rows):
    """The texts of those rows of a table."""
    return page.locator(rows).evaluate_all("rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))")


def is_rounded(text, value):
    """Whether the text is the value, rounded once to three significant digits or more."""
    return any(float(text) == float(f"{value:.{digits}g}") for digits in range(3, 12))


def edit_lines(path, change):
    lines = read_lines(path)
    change(lines)
    write_rows(path, lines)


def edit_episodes(run, step, change):
    edit_lines(run / f"episodes/train-{step:06d}.jsonl", change)
