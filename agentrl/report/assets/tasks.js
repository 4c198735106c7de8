// The held-out tasks that two runs have both played, and how each did on them.

const MAX_TASKS = 1000;
const NOT_LOADED = "This could not be loaded.";

// By their names in the address: a label, and which pairs of scores are of that kind.
const KINDS = {
  "": ["They differ", (first, second) => first !== second],
  first: ["First is better", (first, second) => first > second],
  second: ["Second is better", (first, second) => first < second],
};
const RATE_KINDS = {
  both: ["Both solve", (first, second) => first === second && first > 0],
  neither: ["Neither solves", (first, second) => first === second && first === 0],
};
const REWARD_KINDS = { equal: ["Equal", (first, second) => first === second] };

let defaultKeys = [];
let latestTaskRequest = 0;
let shownList = ""; // all that the list was drawn from

const taskKinds = () => ({ ...KINDS, ...(data.isRate ? RATE_KINDS : REWARD_KINDS) });
const chosenKind = () => (Object.hasOwn(taskKinds(), address.get("show")) ? address.get("show") : "");
const runWithKey = (key) => comparedRuns().find((run) => run.key === key);

// One of the first row and one of the next. Once both have results they stay, or news would swap the list.
function defaultRuns() {
  const kept = defaultKeys.map(runWithKey);
  if (kept.length && kept.every((run) => run?.isCounted)) return kept;
  const leaders = data.rows.flatMap((row) => row.runs.find((run) => run.isCounted) ?? []);
  const runs = unique([...leaders, ...comparedRuns().filter((run) => run.isCounted), ...comparedRuns()]).slice(0, 2);
  defaultKeys = runs.length === 2 && runs.every((run) => run.isCounted) ? runs.map((run) => run.key) : [];
  return runs;
}

// A run that the address names is never replaced by another. If it is not here, it is undefined.
function chosenRuns() {
  const defaults = defaultRuns();
  return ["first", "second"].map((side, place) =>
    address.get(side) ? runWithKey(keyIn(address.get(side))) : defaults[place],
  );
}

// { runs, steps, evaluations, tasks }, where a task has a score and an episode for each run. Or why there are none.
async function loadTasks(runs) {
  const missing = ["first", "second"].find((side, place) => address.get(side) && !runs[place]);
  if (missing) return `The run of this link, ${nameIn(address.get(missing))}, is not here, or is another one now.`;
  if (!runs.every(Boolean) || runs[0] === runs[1]) return "Choose two different runs.";

  const [first, second] = runs.map((run) => run.key);
  const source = isLive ? await ask("tasks", { first, second, steps: address.get("steps") }) : data;
  if (!source) return NOT_LOADED;
  const reversed = source.pairs[`${second} ${first}`];
  const usual = source.pairs[`${first} ${second}`] ?? reversed.toReversed?.() ?? reversed;
  const steps = /^\d+,\d+$/.test(address.get("steps")) ? address.get("steps").split(",").map(Number) : usual;
  if (typeof steps === "string") return `No tasks are compared: ${steps}.`;

  const lacking = (side) => `this file leaves out step ${steps[side]} of ${runs[side].name}, to stay small`;
  const evaluations = runs.map((run, side) => source.evaluations[`${run.key} ${steps[side]}`] ?? lacking(side));
  const reason = evaluations.find((evaluation) => typeof evaluation === "string");
  if (reason) return `No tasks are compared: ${reason}.`;

  const shared = Object.keys(source.tasks).filter((key) => evaluations.every(({ scores }) => key in scores));
  const tasks = shared.map((key) => {
    const [id, env, question] = source.tasks[key];
    const own = evaluations.map(({ scores }) => scores[key]);
    return {
      key,
      name: env ? `${env}/${id}` : id,
      question,
      scores: own.map(([score]) => score),
      episodes: own.map(([, episode]) => episode),
    };
  });
  return { runs, steps, evaluations, tasks };
}

function tasksOfKind(tasks, kind) {
  const words = address.get("search").toLowerCase().split(/\s+/);
  const isFound = (task) => words.every((word) => `${task.name} ${task.question}`.toLowerCase().includes(word));
  return tasks.filter((task) => taskKinds()[kind][1](...task.scores) && isFound(task));
}

// What the address must hold, so that it opens these very episodes for anyone.
function taskAddress({ runs, steps }, task) {
  return { first: addressOf(runs[0]), second: addressOf(runs[1]), steps: steps.join(","), task: task.key, seen: "" };
}

function scoreLabel(score) {
  return data.isRate ? tag(score ? "solved" : "failed", score ? "good" : "bad") : formatShort(score);
}

function taskRow(list, task) {
  const link = make("a", { href: address.with(taskAddress(list, task)) }, task.name);
  const scores = task.scores.map((score) => make("td", { title: String(score) }, scoreLabel(score)));
  const row = make("tr", {}, make("td", {}, link), make("td", {}, task.question), scores);
  row.onclick = (event) => {
    const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey);
    if (!isPlain || (event.target !== link && !getSelection().isCollapsed)) return;
    event.preventDefault();
    link.focus({ preventScroll: true });
    openPair(list, task);
  };
  return keyed(task.key, row);
}

function kindButton(list, kind) {
  const count = formatCount(tasksOfKind(list.tasks, kind).length);
  const button = make(
    "button",
    { onclick: () => address.go({ show: kind }) },
    `${taskKinds()[kind][0]} `,
    make("b", {}, count),
  );
  button.ariaPressed = kind === chosenKind();
  return keyed(`show ${kind}`, button);
}

function showList(list) {
  const hasTasks = typeof list !== "string";
  const basis = JSON.stringify([
    location.hash,
    data.metric,
    hasTasks ? [list.runs.map(addressOf), list.steps, list.tasks] : list,
  ]);
  if (basis === shownList) return;
  shownList = basis;

  if (!hasTasks) {
    byId("count").textContent = list;
    for (const id of ["kinds", "columns", "rows"]) byId(id).replaceChildren();
    return;
  }
  const matching = tasksOfKind(list.tasks, chosenKind());
  const cut = matching.length > MAX_TASKS ? ` The first ${formatCount(MAX_TASKS)} are listed.` : "";
  const advice = matching.length ? " Open one to read both episodes." : "";
  byId("count").textContent =
    `${formatCount(matching.length)} of ${counted(list.tasks.length, "shared task")}.${cut}${advice}`;
  byId("kinds").replaceChildren(...Object.keys(taskKinds()).map((kind) => kindButton(list, kind)));
  const names = list.runs.map((run, side) =>
    make("th", {}, run.name, make("small", {}, ` at step ${list.steps[side]}`)),
  );
  byId("columns").replaceChildren(make("th", {}, "Task"), make("th", {}, "Question"), ...names);
  byId("rows").replaceChildren(...matching.slice(0, MAX_TASKS).map((task) => taskRow(list, task)));
}

async function showTasks() {
  const runs = chosenRuns();
  const choices = comparedRuns().map(addressOf).sort(inNaturalOrder);
  for (const [place, side] of ["first", "second"].entries()) {
    offer(byId(side), choices, runs[place] ? addressOf(runs[place]) : "", nameIn);
  }
  if (byId("search").value !== address.get("search")) byId("search").value = address.get("search");
  byId("tasks").hidden = choices.length < 2 && !address.get("first");
  showView();

  const request = ++latestTaskRequest;
  const list = await loadTasks(runs);
  if (request !== latestTaskRequest) return;
  if (address.get("task")) await showPair(list);
  else keepingPlace(() => showList(list));
}

async function openTasksOf(first, second) {
  await address.go({ first: addressOf(first), second: addressOf(second), steps: "" });
  byId("tasks").scrollIntoView();
  byId("second").focus({ preventScroll: true });
}

function addTaskControls() {
  const choose = () => address.go({ first: byId("first").value, second: byId("second").value, steps: "" });
  byId("first").oninput = byId("second").oninput = choose;
  byId("search").oninput = () => address.go({ search: byId("search").value }, Boolean(address.get("search")));
}
