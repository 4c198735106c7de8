// The table of episodes, with its filters. report/index.py makes the rows.

const ROWS_PER_PAGE = 25;
const NO_CALL = "(no call)";
const COLUMNS = {
  id: "Episode",
  reward: "Reward",
  advantage: "Advantage",
  outcome: "Outcome",
  stop: "Stop",
  taskName: "Task",
  question: "Question",
  reply: "Last reply",
  calls: "Tools called",
};

// The filters that must match exactly. Each gives a row's values, and has a control and a name in the address.
const EXACT_FILTERS = {
  phase: (row) => [row.phase],
  step: (row) => [row.step],
  env: (row) => [row.env],
  task: (row) => [row.task],
  tool: (row) => (row.tools.length ? row.tools : [NO_CALL]),
  error: (row) => row.errors,
  stop: (row) => row.stops,
  outcome: (row) => [row.outcome],
};
const TYPED_FILTERS = ["search", "step", "task"];
const MENU_FILTERS = ["phase", "env", "tool", "error", "stop", "outcome"];
const ALL_FILTERS = [...TYPED_FILTERS, ...MENU_FILTERS, "whole", "page"];
const NO_FILTERS = Object.fromEntries(ALL_FILTERS.map((name) => [name, ""]));

let rows = [];
let menus = {}; // by filter: the values that occur
let lowerCaseStrings = null; // made at the first search

const groupOf = (episodeId) => episodeId.slice(0, episodeId.lastIndexOf("-"));
const taskName = (task, env) => (env ? `${env}: ${task}` : task); // two environments may use the same ids

function readRow([id, reward, advantage, task, env, question, reply, tools, stops, outcome, errors, messages]) {
  const string = (number) => data.strings[number];
  const [phase, step] = id.split("-");
  const [stop, ...branchStops] = stops.map(string);
  const cutBranches = branchStops.filter((each) => each !== "done");
  return {
    id,
    phase,
    step,
    reward,
    advantage,
    task: string(task),
    env: string(env),
    taskName: taskName(string(task), string(env)),
    question: string(question),
    reply: string(reply),
    tools: tools.map(string),
    calls: tools.map(string).join(" "),
    stops: [stop, ...cutBranches],
    stop: cutBranches.length ? `${stop} (a branch: ${cutBranches.join(", ")})` : stop,
    outcome: string(outcome),
    errors: errors.map(string),
    hasMessages: messages !== null,
    searched: [task, env, question, reply, outcome, ...tools, ...errors, ...(messages ?? [])],
  };
}

function readRows() {
  rows = data.rows.map(readRow);
  lowerCaseStrings = null;
  for (const name of MENU_FILTERS) menus[name] = unique(rows.flatMap(EXACT_FILTERS[name])).sort();
}

const isWhole = (row) => isLive || Object.hasOwn(data.packOfGroup, groupOf(row.id));

// A function that tells whether a row contains the word.
function wordFilter(word) {
  lowerCaseStrings ??= data.strings.map((string) => string.toLowerCase());
  const hasWord = lowerCaseStrings.map((string) => string.includes(word)); // once for each text, not for each row
  return (row) => row.id.includes(word) || row.searched.some((number) => hasWord[number]);
}

// The rows that pass those of the exact filters that are set.
function rowsMatching(names) {
  let matching = rows;
  for (const name of names) {
    const wanted = address.get(name);
    if (wanted) matching = matching.filter((row) => EXACT_FILTERS[name](row).includes(wanted));
  }
  return matching;
}

// In the address, "-reward" is by reward, the highest first.
function sortOrder() {
  const column = address.get("sort").replace(/^-/, "");
  return { column: Object.hasOwn(COLUMNS, column) ? column : "id", descending: address.get("sort").startsWith("-") };
}

function sorted(matching) {
  const { column, descending } = sortOrder();
  if (column === "id") return descending ? matching.toReversed() : matching; // they come in the order of the run
  const key = (row) => row[column] ?? 0;
  const direction = descending ? -1 : 1;
  return matching.toSorted((left, right) => direction * ((key(left) > key(right)) - (key(left) < key(right))));
}

// The table's rows on all its pages.
function listedRows() {
  let matching = rowsMatching(Object.keys(EXACT_FILTERS));
  if (address.get("whole")) matching = matching.filter(isWhole);
  for (const word of address.get("search").toLowerCase().split(/\s+/)) {
    if (word) matching = matching.filter(wordFilter(word));
  }
  return sorted(matching);
}

function tableRow(row) {
  const shown = { ...row, reward: formatSigned(row.reward), advantage: formatSigned(row.advantage) };
  const classes = { advantage: signClass(row.advantage), outcome: OUTCOME_CLASSES[row.outcome] };
  const cell = (column) => make("td", { title: row[column] ?? "", className: classes[column] ?? "" }, shown[column]);
  const element = openingRow(row.id, { episode: row.id }, row.id, Object.keys(COLUMNS).slice(1).map(cell));
  element.classList.toggle("left-out", !isWhole(row));
  return element;
}

function showControls() {
  for (const name of TYPED_FILTERS) {
    if (byId(name).value !== address.get(name)) byId(name).value = address.get(name);
  }
  for (const name of MENU_FILTERS) {
    const chosen = address.get(name);
    offer(byId(name), unique(["", ...menus[name], chosen]), chosen, (value) => value || "any");
  }
  byId("env-label").hidden = byId("env").options.length === 1;
  byId("whole").checked = Boolean(address.get("whole"));
  byId("whole-label").hidden = rows.every(isWhole);

  const { column, descending } = sortOrder();
  for (const button of byId("columns").querySelectorAll("button")) {
    const arrow = descending ? " ↓" : " ↑";
    button.textContent = COLUMNS[button.name] + (button.name === column && address.get("sort") ? arrow : "");
  }
}

function showTable() {
  showControls();
  byId("rows").replaceChildren(...pageOf(listedRows(), ROWS_PER_PAGE, "page", byId("row-pages")).map(tableRow));
}

function sayWhatIsLeftOut() {
  const sentences = [
    `The table lists ${formatCount(rows.length)} of ${counted(data.total, "episode")}. Its search reads the first`,
    `${formatCount(data.messageChars)} characters of each message, without reasoning and system prompts.`,
  ];
  const abridged = rows.filter((row) => !row.hasMessages).length;
  if (abridged) sentences.push(`In ${counted(abridged, "episode")}, it reads only the columns and the errors.`);
  if (isLive && (abridged || rows.length < data.total)) sentences.push("Enter a step to get all of it.");

  const whole = rows.filter(isWhole).length;
  if (whole < rows.length) {
    sentences.push(`This file holds the whole conversations of ${formatCount(whole)}, whose ids are blue.`);
    sentences.push("agentrl watch has them all.");
  }
  byId("left-out").textContent = sentences.join(" ");
}

// A second click on a column reverses its order.
function sortBy(column) {
  const now = sortOrder();
  address.go({ sort: column === now.column && !now.descending ? `-${column}` : column, page: "" });
}

// A link that brings the table into sight, with just these filters.
function tableLink(filters, content) {
  const changes = { ...NO_FILTERS, ...filters };
  return pageLink(changes, content, () => {
    address.go(changes);
    byId("episodes").scrollIntoView({ block: "nearest" });
  });
}

function addTableControls() {
  for (const [name, heading] of Object.entries(COLUMNS)) {
    byId("columns").append(make("th", {}, make("button", { name, onclick: () => sortBy(name) }, heading)));
  }
  for (const name of TYPED_FILTERS) {
    byId(name).oninput = () => address.go({ [name]: byId(name).value, page: "" }, Boolean(address.get(name)));
  }
  for (const name of MENU_FILTERS) byId(name).oninput = () => address.go({ [name]: byId(name).value, page: "" });
  byId("whole").oninput = () => address.go({ whole: byId("whole").checked ? "yes" : "", page: "" });
  byId("clear").onclick = () => address.go(NO_FILTERS);
}
