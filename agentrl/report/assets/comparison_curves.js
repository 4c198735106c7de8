// The runs' curves over each other. The seeds of one row share a colour, and each keeps its look as ranks change.

const DASHES = ["none", "5 2", "1.5 2", "5 2 1.5 2"];

const givenColours = new Map(); // by a run's key
const givenDashes = new Map();

const byStart = (left, right) => left.started.localeCompare(right.started) || left.name.localeCompare(right.name);
const oldestRun = (row) => row.runs.toSorted(byStart)[0];

// There are only so many colours. By default, they go to the first row, to those that are running, and to the best.
function drawnRows() {
  if (address.get("curves")) {
    const keys = address.get("curves").split(",");
    return data.rows.filter((row) => row.runs.some((run) => keys.includes(run.key))).slice(0, COLOURS.length);
  }
  const running = data.rows.filter((row) => row.runs.some((run) => run.status === "running"));
  return unique([...data.rows.slice(0, 1), ...running, ...data.rows]).slice(0, COLOURS.length);
}

function toggleRow(row) {
  const rows = drawnRows();
  const wanted = rows.includes(row) ? rows.filter((other) => other !== row) : [...rows, row];
  address.go({ curves: wanted.map((other) => oldestRun(other).key).join(",") || "none" }, true);
}

// A Map from each drawn row to its colour: the one that it had, or else the one of its turn, or else any free one.
function rowColours() {
  const oldestFirst = data.rows.toSorted((left, right) => byStart(oldestRun(left), oldestRun(right)));
  const drawn = drawnRows();
  const colours = new Map();
  const wishes = [
    (row) => row.runs.map((run) => givenColours.get(run.key)),
    (row) => [COLOURS[oldestFirst.indexOf(row) % COLOURS.length]],
    () => COLOURS,
  ];
  for (const wish of wishes) {
    for (const row of oldestFirst.filter((each) => drawn.includes(each) && !colours.has(each))) {
      const colour = wish(row).find((each) => each && ![...colours.values()].includes(each));
      if (colour) colours.set(row, colour);
    }
  }

  givenColours.clear();
  for (const [row, colour] of colours) {
    for (const [turn, run] of row.runs.toSorted(byStart).entries()) {
      givenColours.set(run.key, colour);
      if (!givenDashes.has(run.key)) givenDashes.set(run.key, DASHES[turn % DASHES.length]);
    }
  }
  return colours;
}

function overlay(colours, title, phase, metric) {
  const runs = [...colours.keys()].flatMap((row) => row.runs);
  runs.sort((left, right) => inNaturalOrder(left.name, right.name));
  const curves = runs.map((run) => {
    const [steps, values] = run.curves[`${phase} ${metric}`];
    const lines = steps.map((step, place) => ({ phase, step, [metric]: values[place] }));
    const points = curvePoints(lines, phase, metric);
    return { name: run.name, points, colour: givenColours.get(run.key), dash: givenDashes.get(run.key) };
  });
  return chart(title, curves);
}

function showCurves(colours) {
  const rewards = overlay(colours, "Reward", "train", "reward");
  byId("charts").replaceChildren(
    ...overlay(colours, `Held-out ${data.metric}`, "eval", data.metric),
    ...(rewards.length ? rewards : overlay(colours, "Loss", "train", "loss")),
    ...overlay(colours, "Success", "train", "success"),
    ...overlay(colours, "Entropy", "train", "entropy"),
  );
  const count = `The curves are of ${colours.size} of ${counted(data.rows.length, "row")}.`;
  byId("drawn").textContent =
    colours.size < data.rows.length ? `${count} Tick up to ${COLOURS.length} in the table.` : "";
}
