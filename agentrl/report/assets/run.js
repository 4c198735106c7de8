// The report on one run: its heading, and how its parts follow the data and the address.

const STATUS_TEXTS = {
  starting: "starting",
  running: isLive ? "still running" : "running when this file was written",
  unfinished: "unfinished: it was stopped or has failed",
  "stopped early": "stopped early, for want of a gain",
  finished: "finished",
};

const drawnFor = new Map(); // by a function that draws a part: the data and the choices that it last did so for

function showHeader() {
  const steps = data.metrics.filter((line) => line.phase === "train").length;
  const filtered = data.filtered ? " chosen by a filter" : "";
  document.title = `${data.name} · agentrl`;
  byId("name").textContent = data.name;
  byId("summary").textContent = `${counted(steps, "step")} · ${counted(data.total, "episode")}${filtered}`;
  byId("status").textContent = STATUS_TEXTS[data.status];
  byId("status").className = data.status === "unfinished" ? "bad" : "";
  byId("back").hidden = !data.back;
  if (data.back) byId("back").href = data.back;
}

// Draws a part, unless the data and those names of the address that it follows are as they were.
function refresh(show, names = []) {
  const choices = JSON.stringify(names.map((name) => address.get(name)));
  if (drawnFor.get(show)?.data !== data || drawnFor.get(show).choices !== choices) show();
  drawnFor.set(show, { data, choices });
}

async function followAddress() {
  const isReading = Boolean(address.get("episode"));
  byId("overview").hidden = isReading;
  byId("reader").hidden = byId("reader-controls").hidden = !isReading;
  if (isReading) return showReader();

  for (const show of [showProgress, showCurves, sayWhatIsLeftOut]) refresh(show);
  refresh(showFailures, FAILURE_SCOPE);
  showHeldOut();
  showTable();
}

function showRun() {
  readRows();
  showHeader();
  return followAddress();
}

function main() {
  addTableControls();
  addReaderControls();
  let askedStep = address.get("step");
  const askForNews = follow(showRun, () => ({ step: address.get("step") }));

  address.onchange = async () => {
    if (address.get("step") !== askedStep) askForNews();
    askedStep = address.get("step");
    if (data) await keepingPlace(followAddress);
  };
}

// The viewers' scripts follow this one, and must have run first.
document.addEventListener("DOMContentLoaded", main);
