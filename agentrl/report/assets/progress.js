// What the report opens with: whether the run has learned, what went wrong, and what to try next.
// report/progress.py makes the data.

const VERDICTS = {
  better: ["It learned", "good"],
  worse: ["It got worse", "bad"],
  unclear: ["No change that stands out from chance", ""],
  untested: ["Before and after", ""],
};
const LIMIT_TEXTS = { turns: "ran out of turns", length: "were cut off", context: "ran out of context" };
const TREND_STEPS = 5; // the most that are averaged at each end of a run
const LISTED_STEPS = 8; // of one warning

const linesWith = (phase, metric) => data.metrics.filter((line) => line.phase === phase && typeof line[metric] === "number");
const hasWarmStart = () => linesWith("warm_start", "loss").length > 0;
const metricName = (metric) => metric.replaceAll("_", " ");
const headline = (before, after) => make("p", { id: "headline" }, after === undefined ? before : `${before} → ${after}`);

function testSentences({ difference, interval, better, worse, p_value: p, tasks }) {
  const range = interval ? `, with a 95% interval of ${interval.map(formatSigned).join(" to ")}` : "";
  return [
    make("p", { id: "gain" }, make("b", {}, formatSigned(difference)), ` on the ${counted(tasks, "task")} that both evaluations scored${range}.`),
    remark(`${formatCount(better)} got better and ${formatCount(worse)} worse (p = ${formatShort(p)}).`, " The interval is over tasks, and knows nothing of other seeds."),
  ];
}

function heldOutResult({ metric, steps, values, verdict, test }) {
  const [title, className] = steps.length > 1 ? VERDICTS[verdict] : ["Evaluated only once so far", ""];
  const lastStep = data.metrics.findLast((line) => line.phase === "train")?.step;
  const notes = [`Held-out ${metricName(metric)} at step ${steps.join(" and at step ")}.`];
  if (steps[0] === 0 && hasWarmStart()) notes.push("Step 0 is after the warm start.");
  if (data.metrics.some((line) => line.phase === "eval_again")) notes.push("Earlier evaluations had other tasks.");
  if (lastStep > steps.at(-1)) notes.push(`The run has gone on to step ${lastStep}.`);
  if (steps.length > 1 && !test) notes.push("No scores by task are stored, so there is no interval.");
  return [
    make("h2", { className }, title),
    headline(...values.map((value) => formatShort(value))),
    remark(notes.join(" ")),
    ...(test ? testSentences(test) : []),
  ];
}

// Without held-out tasks, only the training steps tell anything.
function trainingTrend() {
  const metric = ["success", "reward", "loss"].find((each) => linesWith("train", each).length > 1);
  const title = make("h2", {}, "Not evaluated");
  if (!metric) return [title, remark("It is too early to tell whether it learns.")];

  const lines = linesWith("train", metric);
  const count = Math.min(TREND_STEPS, Math.floor(lines.length / 2));
  const means = [lines.slice(0, count), lines.slice(-count)].map((part) => formatShort(meanOf(part.map((line) => line[metric]))));
  const which = count > 1 ? `mean of the first and of the last ${count} steps` : "first and the last step";
  return [title, headline(...means), remark(`The ${metric} in training: the ${which}. Their tasks differ, so this is no test.`)];
}

function warningItem({ steps, text }) {
  const when = unique(steps);
  const listed = when.length > LISTED_STEPS ? `${when[0]} to ${when.at(-1)} (${when.length} of them)` : when.join(", ");
  const label = when.length > 1 ? `Steps ${listed}. At the last: ` : `Step ${listed}: `;
  return make("li", { className: "warning" }, make("b", {}, label), text);
}

// What the episodes of the latest evaluation, or else of the latest step, ran into.
function latestTroubles() {
  const latest = rows.findLast((row) => row.phase === "eval" && row.step !== "0") ?? rows.at(-1);
  if (!latest || data.filtered || rows.length < data.total) return [];
  const { phase, step } = latest;
  const played = rows.filter((row) => row.phase === phase && row.step === step);
  const scope = played.filter((row) => !isAided(row));
  const { judged, failed } = scope.reduce(addToCount, newCount());

  const failures = `${formatCount(failed)} of ${formatCount(judged)}${judged < scope.length ? " with an outcome" : ""} failed`;
  const found = failed ? [tableLink({ phase, step, outcome: "failed" }, failures)] : [];
  const share = (line) => `${formatCount(line.episodes)} of ${formatCount(scope.length)}`;
  for (const line of tally(scope, "stop").filter(({ label }) => label !== "done")) {
    found.push(tableLink({ phase, step, ...line.filters }, `${share(line)} ${LIMIT_TEXTS[line.label]}`));
  }
  const [error] = tally(scope, "error").sort((left, right) => right.episodes - left.episodes);
  if (error) found.push(tableLink({ phase, step, ...error.filters }, `${share(error)} met “${error.label}”`));
  if (!found.length) return [];

  let where = phase === "eval" ? `Of the held-out episodes at step ${step}` : `Of the episodes of step ${step}`;
  if (step === "0" && !hasWarmStart()) where += ", before training";
  if (scope.length < played.length) where += " that had no hint or search";
  return [make("li", {}, `${where}:`, make("ul", {}, found.map((link) => make("li", {}, link))))];
}

function otherEvents() {
  const events = data.changes.map(([step, change]) => `Resumed after step ${step} with a change. ${change}`);
  const dropped = data.metrics.reduce((sum, line) => sum + (line.dropped ?? 0), 0);
  if (dropped) events.push(`Dropped after a failure, and so in no score: ${counted(dropped, "episode")}.`);
  for (const [metric, aid] of [["hinted", "a hint"], ["searched", "a search"]]) {
    const steps = linesWith("train", metric).filter((line) => line[metric] > 0);
    if (!steps.length) continue;
    const text = `Groups needed ${aid} in ${counted(steps.length, "step")}, last in step ${steps.at(-1).step}`;
    events.push(tableLink({ outcome: metric }, text));
  }
  return events.map((event) => make("li", {}, event));
}

const withCode = (sentence) => sentence.split("`").map((part, index) => (index % 2 ? make("code", {}, part) : part));

function showProgress() {
  byId("learning").replaceChildren(...(data.learning ? heldOutResult(data.learning) : trainingTrend()));

  const orElse = (items, word) => (items.length ? items : [make("li", { className: "context" }, word)]);
  const troubles = [...data.warnings.map(warningItem), ...latestTroubles(), ...otherEvents()];
  byId("warnings").replaceChildren(...orElse(troubles, "The run has given no warning."));
  const advice = data.advice.map((sentence) => make("li", {}, withCode(sentence)));
  byId("advice").replaceChildren(...orElse(advice, "Nothing so far."));
}
