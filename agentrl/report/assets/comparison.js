// The comparison of runs: its heading, and how its parts follow the data and the address.
// report/comparison_data.py makes its data.

const comparedRuns = () => data.rows.flatMap((row) => row.runs);
const addressOf = (run) => `${run.name}~${run.key}`; // the key decides, and the name is for the reader
const nameIn = (runAddress) => runAddress.replace(/~\w*$/, "");
const keyIn = (runAddress) => runAddress.split("~").at(-1);
const inNaturalOrder = new Intl.Collator("en", { numeric: true }).compare;

// A link to the run's report, where there is a server.
function runLink(run, content, episode) {
  if (!isLive || !run.key) return make("span", {}, content);
  const path = addressOf(run).split("/").map(encodeURIComponent).join("/");
  return make("a", { href: `/runs/${path}/${episode ? `#episode=${episode}` : ""}` }, content);
}

function showHeading() {
  const runs = [...comparedRuns(), ...data.unread];
  const running = runs.filter((run) => run.status === "running" || run.status === "starting").length;
  const parts = [counted(runs.length, "run"), counted(data.rows.length, "setting"), running && `${running} running`];
  byId("summary").textContent = runs.length ? parts.filter(Boolean).join(" · ") : "";
  const headline = data.headline + (data.testsFollow ? " The tests follow." : "");
  byId("headline").textContent = runs.length ? headline : `Waiting for a run in ${data.places.join(", ")}.`;
}

function showComparison() {
  if (data.onlyRun) return location.replace(data.onlyRun);
  showHeading();
  showTablesAndCurves();
  return showTasks();
}

let drawnCurves = "";

function showTablesAndCurves() {
  drawnCurves = address.get("curves");
  const colours = rowColours();
  showTables(colours);
  showCurves(colours);
}

document.title = "Comparison · agentrl";
addTaskControls();
addPairControls();
address.onchange = () => {
  if (!data) return;
  if (address.get("curves") !== drawnCurves) keepingPlace(showTablesAndCurves);
  return showTasks();
};
follow(showComparison);
