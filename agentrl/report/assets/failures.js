// Where the episodes of the chosen phase, step and environment fail. Each line filters the table to its own.

const FAILURE_KINDS = { tool: "By tool", error: "By error", stop: "By stop reason", task: "By task", env: "By environment" };
const FAILURE_SCOPE = ["phase", "step", "env"];
const LINES_PER_KIND = 6;
const MORE_LINES = 50;

const lineLimits = new Map(); // by kind, where the reader has asked for more

const isAided = (row) => row.outcome === "hinted" || row.outcome === "searched";
const newCount = () => ({ episodes: 0, judged: 0, failed: 0, rewards: 0 });

function addToCount(count, row) {
  count.episodes += 1;
  count.judged += row.outcome !== "";
  count.failed += row.outcome === "failed";
  count.rewards += row.reward;
  return count;
}

// A line for each value of a filter. The most failures come first, and then the commonest errors or the lowest rewards.
function tally(scope, kind) {
  const lines = new Map();
  for (const row of scope) {
    for (const value of EXACT_FILTERS[kind](row)) {
      // An id names a task only within one phase and environment.
      const key = kind === "task" ? `${row.phase}\n${row.env}\n${value}` : value;
      if (!lines.has(key)) {
        const label = kind === "task" ? `${row.taskName} (${row.phase})` : value;
        const own = kind === "task" ? { phase: row.phase, env: row.env } : {};
        lines.set(key, { label, filters: { ...own, [kind]: value }, ...newCount() });
      }
      addToCount(lines.get(key), row);
    }
  }
  const rank = (line) => (kind === "error" ? -line.episodes : line.rewards / line.episodes);
  return [...lines.values()].sort((left, right) => right.failed - left.failed || rank(left) - rank(right));
}

function failureLine({ label, filters, episodes, judged, failed, rewards }, showsFailed) {
  const scope = Object.fromEntries(FAILURE_SCOPE.map((name) => [name, address.get(name)]));
  const cells = [tableLink({ ...scope, ...filters }, label), formatCount(episodes)];
  if (showsFailed) {
    const share = `${formatCount(failed)} of ${formatCount(judged)}`;
    cells.push(failed ? tableLink({ ...scope, ...filters, outcome: "failed" }, share) : judged ? share : "");
  }
  cells.push(formatSigned(rewards / episodes));
  const line = make("tr", {}, cells.map((cell) => make("td", {}, cell)));
  line.dataset.key = label;
  return line;
}

function failureList(kind, lines, showsFailed) {
  const limit = lineLimits.get(kind) ?? LINES_PER_KIND;
  const headings = [FAILURE_KINDS[kind], "episodes", ...(showsFailed ? ["failed"] : []), "mean reward"];
  const head = make("thead", {}, make("tr", {}, headings.map((heading) => make("th", {}, heading))));
  const body = make("tbody", {}, lines.slice(0, limit).map((line) => failureLine(line, showsFailed)));
  const list = make("div", { id: `by-${kind}` }, make("table", {}, head, body));

  if (lines.length > limit) {
    const onclick = () => {
      lineLimits.set(kind, limit + MORE_LINES);
      keepingPlace(showFailures);
    };
    list.append(make("button", { onclick }, `${formatCount(lines.length - limit)} more`));
  }
  return list;
}

function failureSummary({ episodes, judged, failed }, aided) {
  const sentences = [];
  if (judged) sentences.push(`${formatCount(failed)} of ${counted(judged, "episode")} failed.`);
  if (episodes > judged) {
    const unjudged = counted(episodes - judged, judged ? "other" : "episode");
    sentences.push(`Nothing says whether ${unjudged} succeeded, so they count as neither.`);
  }
  if (aided) sentences.push(`Not counted: ${formatCount(aided)} with a hint or a search.`);
  if (rows.length < data.total) sentences.push("These are counts of the episodes that the table lists.");
  return sentences.join(" ");
}

function showFailures() {
  const matching = rowsMatching(FAILURE_SCOPE);
  const scope = matching.filter((row) => !isAided(row));
  const total = scope.reduce(addToCount, newCount());
  const chosen = FAILURE_SCOPE.filter((name) => address.get(name)).map((name) => `${name} ${address.get(name)}`);
  const where = chosen.length ? `In ${chosen.join(", ")}: ` : "";
  byId("failure-count").textContent = where + (failureSummary(total, matching.length - scope.length) || "no episodes.");

  const lists = [];
  for (const kind of Object.keys(FAILURE_KINDS)) {
    const lines = tally(scope, kind).filter((line) => line.label);
    if (lines.length) lists.push(failureList(kind, lines, total.judged > 0));
  }
  byId("failures").replaceChildren(...lists);
}
