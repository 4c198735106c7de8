// The end of a conversation: each term of its reward, beside what earned it.

const labelled = (label, ...content) => make("div", { className: "labelled" }, make("span", {}, label), make("div", {}, ...content));
const callAsText = (call) => `${call.name}(${call.arguments.map((argument) => argument.join(": ")).join(", ")})`;

// An unfinished episode has none.
function finalAnswer(episode) {
  if (episode.stop !== "done") return "";
  return episode.answer ?? repliesOf(episode).at(-1)?.text ?? "";
}

function answerEvidence(episode) {
  const answer = finalAnswer(episode);
  const expected = episode.expectedAnswers.map((each) => textBlock(each));
  return [
    ...(expected.length ? [labelled("expected", expected)] : []),
    labelled("answer", answer ? textBlock(answer) : "none"),
  ];
}

function callEvidence(episode) {
  const list = (calls) => textBlock(calls.map((call) => call.error || callAsText(call)).join("\n") || "no call", "code");
  const calls = repliesOf(episode).flatMap((reply) => reply.calls ?? []);
  const made = labelled("made", list(calls));
  if (!episode.expectedCalls) return [made];

  const named = unique([...episode.expectedCalls, ...calls].map((call) => call.name));
  const free = calls.length ? named.filter((name) => episode.freeTools.includes(name)) : []; // with no call, all are owed
  const note = free.length ? [labelled("free", `Success and progress ignore calls of ${free.join(", ")}.`)] : [];
  return [labelled("expected", list(episode.expectedCalls)), made, ...note];
}

// The kinds of evidence that its task has.
function taskEvidence(episode) {
  const hasAnswer = episode.expectedAnswers.length || episode.answer !== null;
  return [...(hasAnswer ? [answerEvidence] : []), ...(episode.expectedCalls ? [callEvidence] : [])];
}

// Beside a term of such a name stands what the built-in one goes by.
const EVIDENCE_OF_TERM = new Map([
  ...["answer", "length"].map((term) => [term, answerEvidence]),
  ...["calls", "match", "arguments"].map((term) => [term, callEvidence]),
  ...["unfinished", "endless", "no_result"].map((term) => [term, (episode) => [`stop: ${STOP_TEXTS[episode.stop]}`]]),
  ["agent", () => ["what the agent returned, times its weight"]],
]);

function turnsThatEarned(view, episode, term) {
  const earning = repliesOf(episode).filter(({ turn }) => turn.rewards.some(([name, value]) => name === term && value));
  if (!earning.length) return [];
  return [labelled("in turns", earning.map(({ turn }) => turnButton(view, turn.number)))];
}

function scoreView(view, episode) {
  const reasons = new Map(episode.reasons);
  const shownEvidence = new Set();
  const evidence = (show) => {
    if (!show || shownEvidence.has(show)) return []; // several terms may go by the same
    shownEvidence.add(show);
    return show(episode);
  };
  const row = (name, value, content, className = "") =>
    make(
      "div",
      { className: `term ${className}` },
      make("b", {}, name),
      make("span", { className: `value ${signClass(value)}`, title: value ?? "" }, formatSigned(value)),
      make("div", { className: "evidence" }, content),
    );

  const rows = [];
  for (const [term, value] of episode.rewards) {
    const turns = turnsThatEarned(view, episode, term);
    const kinds = term === "progress" ? taskEvidence(episode) : [EVIDENCE_OF_TERM.get(term)];
    const content = turns.length ? turns : kinds.flatMap(evidence);
    if (reasons.has(term)) content.push(textBlock(reasons.get(term), "reason"));
    reasons.delete(term);
    rows.push(row(term, value, content));
  }
  for (const [term, reason] of reasons) rows.push(row(term, null, textBlock(reason, "reason"))); // it scored in parts

  const sum = episode.rewards.reduce((total, [, value]) => total + value, 0);
  const remarks = [];
  if (Math.abs(sum - episode.reward) > ROUNDING) remarks.push(`The terms' sum, ${formatSigned(sum)}, is clipped.`);
  if (!episode.graded) remarks.push("No term has graded this episode, so its reward does not say how it did.");
  rows.push(row("reward", episode.reward, remarks.join(" "), "total"));

  const score = make("div", { className: "score" }, rows, taskEvidence(episode).flatMap(evidence));
  if (episode.state) score.append(folded("The tools' state at the end", textBlock(episode.state, "state code")));
  return score;
}
