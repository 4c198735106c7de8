// Where the failed episodes of the chosen phase and step gather. Each line filters the table to its own.

const FAILURE_KINDS = { tool: "By tool", error: "By error", stop: "By stop reason", task: "By task" };
const LINES_PER_KIND = 6;

// For each value of a filter, how many episodes have it and how many of those failed. The most failures come first.
function tally(scope, filter) {
  const counts = new Map();
  for (const row of scope) {
    for (const value of EXACT_FILTERS[filter](row)) {
      // Training and held-out tasks come from different files, so their ids may be the same.
      const phase = filter === "task" ? row.phase : address.get("phase");
      const label = filter === "task" ? `${value} (${phase})` : value;
      if (!counts.has(label)) counts.set(label, { label, value, phase, failed: 0, total: 0 });
      counts.get(label).total += 1;
      counts.get(label).failed += row.outcome === "failed";
    }
  }
  return [...counts.values()].filter((count) => count.failed).sort((left, right) => right.failed - left.failed);
}

function failureLink(filter, { label, value, phase, failed, total }) {
  const changes = { ...NO_FILTERS, phase, step: address.get("step"), [filter]: value, outcome: "failed" };
  const share = make("span", {}, `${formatCount(failed)} of ${formatCount(total)}`);
  const link = make("a", { href: address.with(changes), title: label }, make("span", {}, label), share);
  link.dataset.key = `${filter} ${label}`;
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // for a new tab or window
    event.preventDefault();
    address.go(changes);
    byId("episodes").scrollIntoView({ block: "nearest" });
  };
  return link;
}

function showFailures() {
  const scope = rowsMatching(["phase", "step"]).filter((row) => !["hinted", "searched"].includes(row.outcome));
  const failed = scope.filter((row) => row.outcome === "failed").length;
  let summary = `${formatCount(failed)} of ${counted(scope.length, "episode")} failed.`;
  if (scope.some((row) => !row.outcome)) {
    summary += " Without the environment's word, a failure is a missed answer, an error, or an unfinished episode.";
  }
  byId("failure-count").textContent = summary;

  const lists = [];
  for (const [filter, heading] of Object.entries(FAILURE_KINDS)) {
    const links = tally(scope, filter).slice(0, LINES_PER_KIND).map((count) => failureLink(filter, count));
    if (links.length) lists.push(make("div", { id: `by-${filter}` }, make("h3", {}, heading), links));
  }
  byId("failures").replaceChildren(...lists);
}
