// The chosen episode, among the others of its group. report/trees.py makes the tree.

const SHOWN_CONTEXT_CHARS = 200; // of a long prompt or observation, until it is expanded
const LEAF_WIDTH = 136; // in pixels. Branches that would be narrower go below each other.

let chosenEpisode = null;
let treeStrings = [];

const text = (number) => treeStrings[number];
const groupOf = (episodeId) => episodeId.slice(0, episodeId.lastIndexOf("-"));

const viewers = new Map();

// An application's script calls this with the application's name and:
//   summarize(view)  returns an element for the box at an episode's end, from the viewer's data on that episode
//   panel            an element below the tree, which the viewer shows. Choosing another episode hides it.
function addViewer(name, viewer) {
  viewers.set(name, viewer);
  viewer.panel.hidden = true;
  byId("viewers").append(viewer.panel);
}

// From a strong red for an unlikely token to a faint green for a certain one.
function tokenColour(logprob) {
  const probability = Math.exp(logprob);
  return `hsl(${140 * probability} 75% 48% / ${0.5 - 0.34 * probability})`;
}

function addColourScale() {
  for (const probability of [1, 0.7, 0.4, 0.1]) {
    const sample = make("span", {}, String(probability));
    sample.style.background = tokenColour(Math.log(probability));
    byId("scale").append(sample);
  }
}

function sampledToken(content, logprob) {
  const title = `log-prob ${logprob}, probability ${formatShort(Math.exp(logprob))}`;
  const span = make("span", { className: "sampled", title }, content);
  span.style.background = tokenColour(logprob);
  return span;
}

function contextText(content) {
  const span = make("span", { className: "context" }, content);
  if (content.length > 2 * SHOWN_CONTEXT_CHARS) {
    const label = `show ${counted(content.length - SHOWN_CONTEXT_CHARS, "more character")}`;
    const shown = make("span", {}, content.slice(-SHOWN_CONTEXT_CHARS));
    const toggle = make("button", {}, label);
    toggle.onclick = () => {
      const expands = toggle.textContent === label;
      toggle.textContent = expands ? "show less" : label;
      shown.textContent = expands ? content : content.slice(-SHOWN_CONTEXT_CHARS);
    };
    span.replaceChildren(toggle, shown);
  }
  return span;
}

function tokenSpan([number, logprob]) {
  return logprob === null ? contextText(text(number)) : sampledToken(text(number), logprob);
}

// Every term that applied, and how they come to the reward.
function termsLine(rewards, reward) {
  const terms = Object.entries(rewards).map(([name, value]) => `${name} ${formatSigned(value)}`);
  const sum = Object.values(rewards).reduce((total, value) => total + value, 0);
  const clipping = `; their sum, ${formatSigned(sum)}, is clipped to ${formatSigned(reward)}`;
  return make("div", { className: "terms" }, terms.join(", ") + (Math.abs(sum - reward) > ROUNDING ? clipping : ""));
}

// The box at the end of a path. All its episodes have the same tokens and the same outcome.
function endBox(episodes) {
  const { reward, rewards, stop, success, advantages, answer, hint, searched, views } = episodes[0];

  const rewardLine = make("div", {}, "reward ", make("b", {}, formatSigned(reward)));
  if (advantages?.length) {
    rewardLine.append(", advantage");
    for (const advantage of unique(advantages)) {
      rewardLine.append(make("b", { className: signClass(advantage) }, ` ${formatSigned(advantage)}`));
    }
  }

  if (success !== null) rewardLine.append(success ? ", succeeded" : ", failed");

  const rolloutNumbers = episodes.map((episode) => episode.id.split("-").at(-1));

  const box = make("div", { className: "end" }, rewardLine, termsLine(rewards, reward));
  if (hint !== null) box.append(make("div", {}, `hinted, and so in no score: ${text(hint)}`));
  if (searched) box.append(make("div", {}, "found by a search, and so in no score"));
  if (answer !== null) box.append(make("div", {}, `answer: ${text(answer)}`));
  const reasons = episodes.flatMap((end) => Object.entries(end.reasons).map(([term, at]) => `${term}: ${text(at)}`));
  for (const reason of unique(reasons)) box.append(make("div", { className: "reason" }, reason));
  box.append(make("div", {}, `${stop} · rollout ${rolloutNumbers.join(", ")}`));
  for (const [name, view] of Object.entries(views)) box.append(viewers.get(name).summarize(view));
  if (episodes.some((episode) => episode.id === chosenEpisode)) box.classList.add("chosen");
  return box;
}

function countLeaves(node) {
  if (!node.branches.length) return 1;
  return node.branches.reduce((sum, branch) => sum + countLeaves(branch), 0);
}

function treeNode(node) {
  const element = make("div", { className: "node" });
  element.dataset.count = counted(node.count, "rollout");
  const leaves = countLeaves(node);
  element.style.flex = `${leaves} 1 ${leaves * LEAF_WIDTH}px`;

  if (node.tokens.length) element.append(make("div", { className: "tokens" }, node.tokens.map(tokenSpan)));
  const outcome = (end) => JSON.stringify([end.rewards, end.stop, end.success, end.answer, end.hint, end.searched, end.views]);
  const byOutcome = Map.groupBy(node.ends, outcome);
  for (const episodes of byOutcome.values()) element.append(endBox(episodes));
  element.append(make("div", { className: "branches" }, node.branches.map(treeNode)));
  return element;
}

// An episode whose tokens the file leaves out, from what its row in the table holds.
function plainEpisode(row) {
  const messages = row.messages ?? [["user", row.question], ["assistant", row.reply]];
  const boxes = messages.map(([role, content]) =>
    make("div", { className: "tokens" }, make("span", { className: "context" }, `${role}\n`), content),
  );
  const end = {
    id: row.id,
    reward: row.reward,
    rewards: JSON.parse(row.terms),
    stop: row.stop,
    success: { succeeded: true, failed: false }[row.outcome] ?? null,
    advantages: row.advantage === null ? null : [row.advantage],
    answer: null,
    hint: null,
    searched: row.outcome === "searched",
    reasons: {},
    views: {},
  };
  const commands = `agentrl watch RUN, or agentrl replay RUN --episode ${groupOf(row.id)}`;
  const advice = `This file leaves out the group's tokens. To see them: ${commands}`;
  return [make("p", {}, advice), ...boxes, endBox([end])];
}

async function findTree(groupId) {
  if (isLive) return (await ask("tree", { group: groupId })) ?? {};
  return { tree: Object.hasOwn(data.trees, groupId) && data.trees[groupId], strings: data.strings };
}

// Shows the episode's group, with that episode marked. `row` is its row in the table, if it has one.
async function showEpisode(episodeId, row) {
  chosenEpisode = episodeId;
  const groupId = groupOf(episodeId);
  const { tree, strings } = await findTree(groupId);
  if (chosenEpisode !== episodeId) return; // another was chosen meanwhile

  for (const viewer of viewers.values()) viewer.panel.hidden = true;
  byId("group-name").textContent = `Group ${groupId}`;
  if (tree) {
    treeStrings = strings;
    byId("gold").textContent = `task ${tree.task}${tree.gold.length ? ` · gold: ${tree.gold.join(" · ")}` : ""}`;
    byId("tree").replaceChildren(treeNode(tree.root));
  } else {
    byId("gold").textContent = row ? `task ${row.task}` : "";
    const content = row ? plainEpisode(row) : [make("p", {}, `There is no episode ${episodeId} here.`)];
    byId("tree").replaceChildren(...content);
  }
}

// As much of the group as fits, and in any case the end of the chosen episode, with its tokens above.
function revealEpisode() {
  byId("group").scrollIntoView({ block: "start" });
  document.querySelector(".end.chosen")?.scrollIntoView({ block: "nearest" });
}
