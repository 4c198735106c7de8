// Which of a run's metrics are drawn together.

// A curve's look follows from its place in `metrics`, so it stays when another gets its first point.
function metricChart(title, phase, metrics) {
  const curves = metrics.map((metric, place) => ({
    name: metric?.replace(/^reward\/|^env\/|_accuracy$|\/(reward|accuracy)$/g, ""),
    points: metric ? curvePoints(data.metrics, phase, metric) : [],
    colour: COLOURS[place % COLOURS.length],
    dash: place < COLOURS.length ? "none" : "5 2",
  }));
  const rollBacks = phase === "warm_start" ? [] : linesWith("train", "rolled_back_to");
  const marks = rollBacks.map((line) => ({ step: line.step, label: `rolled back to step ${line.rolled_back_to}` }));
  return chart(title, curves, marks);
}

function showCurves() {
  const allMetrics = unique(data.metrics.flatMap(Object.keys));
  const matching = (pattern) => allMetrics.filter((metric) => pattern.test(metric));
  const trainLines = data.metrics.filter((line) => line.phase === "train");
  // For what most runs don't have, such as a KL penalty. Any other metric is drawn even if it stays at 0.
  const ifEverSeen = (metric) => (trainLines.some((line) => line[metric]) ? metric : null);
  const isOffline = trainLines.at(-1)?.reward === null; // SFT and DPO have no rewards
  const isDpo = allMetrics.includes("margin");
  const accuracies = [isDpo ? null : "accuracy", "answer_accuracy", "call_accuracy", ...matching(/^env\/.*\/accuracy$/)];

  byId("charts").replaceChildren(
    ...metricChart("Held-out accuracy", "eval", accuracies),
    ...metricChart("Success", "train", ["success", "hinted_success"]),
    ...metricChart("Reward", "train", ["reward", ...matching(/^env\/.*\/reward$/)]),
    ...metricChart("Reward terms", "train", matching(/^reward\//)),
    ...metricChart("Held-out reward", "eval", ["reward"]),
    ...metricChart("Loss", "train", isOffline ? ["loss"] : []),
    ...metricChart("Held-out loss", "eval", ["loss"]),
    ...metricChart("Preference", "train", ["accuracy", "margin"]),
    ...metricChart("Held-out preference", "eval", isDpo ? ["accuracy", "margin"] : []),
    ...metricChart("Learning rate", "train", ["lr"]),
    ...metricChart("How far each step moved (KL)", "train", ["update_kl"]),
    ...metricChart("Groups with a hint or a search", "train", ["hinted", "searched"].map(ifEverSeen)),
    ...metricChart("KL to the teacher", "train", ["teacher_kl"]),
    ...metricChart("Critic", "train", ["value_loss", "explained_variance"]),
    ...metricChart("Entropy and KL", "train", ["entropy", ifEverSeen("kl")]),
    ...metricChart("Without a signal, or unfinished", "train", ["equal_reward_groups", "unsolved_groups", "unfinished"]),
    ...metricChart("Tool errors", "train", [ifEverSeen("tool_error_rate")]),
    ...metricChart("Dropped episodes", "train", [ifEverSeen("dropped")]),
    ...metricChart("Log-prob gap", "train", ["logprob_gap", "logprob_gap_mean"]),
    ...metricChart("Warm start", "warm_start", ["loss"]),
    ...metricChart("Learning rate of the warm start", "warm_start", ["lr"]),
  );
}
