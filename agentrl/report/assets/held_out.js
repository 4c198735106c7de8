// Each held-out task in the first evaluation and in the latest. A row opens its two episodes side by side.

const TASKS_PER_PAGE = 6;

// By how a task's score has changed: whether it is of that kind, and what to call that for a rate and for a reward.
const CHANGES = {
  better: { holds: (before, after) => after > before, rate: "now solved", reward: "higher" },
  worse: { holds: (before, after) => after < before, rate: "no longer solved", reward: "lower" },
  never: { holds: (before, after) => after === before && !after && data.learning.isRate, rate: "failed both times" },
  same: { holds: (before, after) => after === before && (after || !data.learning.isRate), rate: "solved both times", reward: "the same" },
};

const tasksThat = (change) => (data.learning?.tasks ?? []).filter((task) => CHANGES[change].holds(...task.values));
const pairAddress = ({ episodes: [episode, beside] }) => ({ episode, beside });

function chosenChange() {
  if (Object.hasOwn(CHANGES, address.get("change"))) return address.get("change");
  const kinds = data.learning?.verdict === "worse" ? ["worse"] : Object.keys(CHANGES);
  return kinds.find((change) => tasksThat(change).length) ?? "better";
}

function heldOutRow(task) {
  const { isRate } = data.learning;
  const result = (value) => (isRate ? tag(value ? "solved" : "failed", value ? "good" : "bad") : formatSigned(value));
  const cells = [make("td", { title: task.question }, task.question), ...task.values.map((value) => make("td", {}, result(value)))];
  return openingRow(task.episodes[0], pairAddress(task), taskName(task.id, task.env), cells);
}

function showHeldOut() {
  byId("held-out").hidden = !data.learning?.tasks.length;
  if (byId("held-out").hidden) return;

  const { isRate, steps } = data.learning;
  const chosen = chosenChange();
  const buttons = Object.entries(CHANGES).flatMap(([change, names]) => {
    const name = isRate ? names.rate : names.reward;
    const choose = () => address.go({ change, tasks: "" });
    return name ? choice(change, `${formatCount(tasksThat(change).length)} ${name}`, change === chosen, choose) : [];
  });
  byId("changes").replaceChildren(...buttons);

  const headings = ["Task", "Question", ...steps.map((step) => `Step ${step}`)];
  byId("task-columns").replaceChildren(...headings.map((heading) => make("th", {}, heading)));
  const shown = pageOf(tasksThat(chosen), TASKS_PER_PAGE, "tasks", byId("task-pages"));
  byId("task-rows").replaceChildren(...shown.map(heldOutRow));
}
