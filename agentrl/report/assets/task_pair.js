// Two runs' episodes of one task, side by side, in place of the comparison.

let shownPair = { link: "", content: "" }; // it is not drawn again while these stay, or its unfolded texts would close
let neighbours = []; // the addresses of the tasks before and after it in the list

const pairLink = () => ["first", "second", "steps", "task"].map((name) => address.get(name)).join(" ");

function showView() {
  const isOpen = Boolean(address.get("task"));
  byId("overview").hidden = isOpen;
  byId("pair").hidden = !isOpen;
  if (!isOpen) shownPair = { link: "", content: "" };
}

async function openPair(list, task) {
  byId("episodes").replaceChildren();
  const drawn = address.go(taskAddress(list, task));
  history.replaceState({ cameFromList: true }, "");
  scrollTo(0, 0);
  byId("task-name").focus();
  await drawn;
}

// The episode, or why it is not here.
async function loadEpisode(run, evaluation, task) {
  const [, episodeId, packNumber] = evaluation.scores[task.key];
  const group = episodeId.slice(0, episodeId.lastIndexOf("-"));
  const packed = isLive
    ? (await ask(`/runs/~${run.key}/conversations`, { group }))?.pack
    : evaluation.packs[packNumber];
  const episode = packed && (await unpack(packed)).get(episodeId);
  const leftOut = `This file leaves out the episode of ${run.name}, to stay small. agentrl watch has them all.`;
  return episode ?? (isLive ? NOT_LOADED : leftOut);
}

function showPosition(list, task) {
  const tasks = task ? tasksOfKind(list.tasks, chosenKind()) : [];
  const place = tasks.indexOf(task);
  neighbours = [-1, 1].map((by) => place >= 0 && tasks[place + by] && taskAddress(list, tasks[place + by]));
  byId("task-name").textContent = task ? `Task ${task.name}` : "Task";
  byId("position").textContent = place < 0 ? "" : `${formatCount(place + 1)} of ${formatCount(tasks.length)}`;
  byId("previous").ariaDisabled = !neighbours[0];
  byId("next").ariaDisabled = !neighbours[1];
}

async function showPair(list) {
  const request = latestTaskRequest;
  const task = list.tasks?.find((each) => each.key === address.get("task"));
  const load = (run, side) => loadEpisode(run, list.evaluations[side], task);
  const absence = typeof list === "string" ? list : "The two runs have not both played the task of this link.";
  const episodes = task ? await Promise.all(list.runs.map(load)) : [absence];
  if (request !== latestTaskRequest) return;

  const reasons = unique(episodes.filter((episode) => typeof episode === "string"));
  const isOnScreen = shownPair.link === pairLink();
  if (isOnScreen && reasons.includes(NOT_LOADED)) return; // the banner says that it may be out of date
  showPosition(list, task);
  const content = JSON.stringify(episodes);
  if (isOnScreen && shownPair.content === content) return;
  shownPair = { link: pairLink(), content };

  if (reasons.length) {
    byId("episodes").replaceChildren(...reasons.map((reason) => make("p", { className: "notice" }, reason)));
    return;
  }
  const labels = list.runs.map((run, side) =>
    runLink(run, `${run.name} at step ${list.steps[side]}`, task.episodes[side]),
  );
  const scope = list.runs.map((run) => run.key);
  byId("episodes").replaceChildren(...asLinked(episodes, sideBySideView(episodes, labels), scope));
}

function addPairControls() {
  // Going from task to task is one step, so that Back leads to the list.
  const turn = (side) => neighbours[side] && address.go(neighbours[side], true).then(() => scrollTo(0, 0));
  byId("previous").onclick = () => turn(0);
  byId("next").onclick = () => turn(1);
  byId("leave").onclick = async () => {
    if (history.state?.cameFromList) return history.back();
    await address.go({ task: "", seen: "" });
    byId("tasks").scrollIntoView();
  };
}
