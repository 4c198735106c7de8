// Which of a run's metrics are drawn together.

function metricChart(title, phase, metrics) {
  const curves = [];
  for (const metric of metrics) {
    const points = curvePoints(data.metrics, phase, metric);
    const name = metric.replace(/^reward\/|_accuracy$/, "");
    if (points.length) curves.push({ name, points, colour: COLOURS[curves.length % COLOURS.length] });
  }
  return chart(title, curves);
}

function showCurves() {
  const allMetrics = unique(data.metrics.flatMap(Object.keys));
  const matching = (pattern) => allMetrics.filter((metric) => pattern.test(metric));
  const trainLines = data.metrics.filter((line) => line.phase === "train");
  // For what most runs don't have, such as a KL penalty. Any other metric is drawn even if it stays at 0.
  const ifEverSeen = (metric) => (trainLines.some((line) => line[metric]) ? [metric] : []);
  const isOffline = trainLines.at(-1)?.reward === null; // SFT and DPO have no rewards
  const isDpo = allMetrics.includes("margin");

  byId("charts").replaceChildren(
    ...metricChart("Reward", "train", ["reward", ...matching(/^env\/.*\/reward$/)]),
    ...metricChart("Reward terms", "train", matching(/^reward\//)),
    ...metricChart("Held-out accuracy", "eval", [...(isDpo ? [] : ["accuracy"]), "answer_accuracy", "call_accuracy"]),
    ...metricChart("Success", "train", ["success"]),
    ...metricChart("Held-out reward", "eval", ["reward"]),
    ...metricChart("Loss", "train", isOffline ? ["loss"] : []),
    ...metricChart("Held-out loss", "eval", ["loss"]),
    ...metricChart("Preference", "train", ["accuracy", "margin"]),
    ...metricChart("Held-out preference", "eval", isDpo ? ["accuracy", "margin"] : []),
    ...metricChart("KL to the teacher", "train", ["teacher_kl"]),
    ...metricChart("Critic", "train", ["value_loss", "explained_variance"]),
    ...metricChart("Entropy and KL", "train", ["entropy", ...ifEverSeen("kl")]),
    ...metricChart("Without a signal, or unfinished", "train", ["equal_reward_groups", "unsolved_groups", "unfinished"]),
    ...metricChart("Groups with a hint or a search", "train", [...ifEverSeen("hinted"), ...ifEverSeen("searched")]),
    ...metricChart("How far each step moved (KL)", "train", ["update_kl"]),
    ...metricChart("Tool errors", "train", ifEverSeen("tool_error_rate")),
    ...metricChart("Dropped episodes", "train", ifEverSeen("dropped")),
    ...metricChart("Log-prob gap", "train", ["logprob_gap", "logprob_gap_mean"]),
    ...metricChart("Warm start", "warm_start", ["loss"]),
  );
}
