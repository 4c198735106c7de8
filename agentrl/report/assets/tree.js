// A group's episodes as a tree of the tokens that they share. report/trees.py makes it.

const SHOWN_CONTEXT_CHARS = 200; // of a long prompt or observation, until it is expanded
const LEAF_WIDTH = 170; // in pixels. If any branch would be narrower, they all go below each other.

let treeStrings = [];

const text = (number) => treeStrings[number];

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

function colourScale() {
  const samples = [1, 0.7, 0.4, 0.1].map((probability) => {
    const sample = make("span", {}, String(probability));
    sample.style.background = tokenColour(Math.log(probability));
    return sample;
  });
  return make("p", { id: "scale" }, "Grey tokens have mask 0. Sampled ones, by probability: ", samples);
}

function sampledToken(content, logprob) {
  const title = `log-prob ${logprob}, probability about ${Math.exp(logprob).toPrecision(2)}`;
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

function scoreLines({ reward, rewards, advantage }) {
  const score = make("div", {}, "reward ", make("b", {}, formatSigned(reward)));
  if (advantage !== null) score.append(", advantage ", make("b", { className: signClass(advantage) }, formatSigned(advantage)));
  const terms = rewards.map(([name, value]) => `${text(name)} ${formatSigned(value)}`);
  return [score, make("div", {}, terms.join(", "))];
}

// The box at the end of a path, for episodes that have the same tokens and the same score.
function endBox(ends, chosenId) {
  const [end] = ends;
  const links = ends.flatMap(({ id }) => {
    const changes = { episode: id, view: "" };
    return [pageLink(changes, `rollout ${rolloutNumber(id)}`, () => openReader(changes)), " · "];
  });
  const branch = end.branches > 1 ? `branch ${end.branch} of ${end.branches} · ` : "";
  const box = make("div", { className: "end" }, make("div", {}, links, branch, end.stop, end.aid && ` · ${end.aid}`));
  if (end.branch === end.branches) box.append(...scoreLines(end));
  for (const [name, view] of Object.entries(end.views ?? {})) box.append(viewers.get(name).summarize(view));
  box.classList.toggle("chosen", ends.some(({ id }) => id === chosenId));
  return box;
}

function countLeaves(node) {
  if (!node.branches.length) return 1;
  return node.branches.reduce((sum, branch) => sum + countLeaves(branch), 0);
}

function treeNode(node, chosenId) {
  const element = make("div", { className: "node" });
  element.dataset.count = counted(node.count, "rollout");
  element.style.flexGrow = countLeaves(node);
  if (node.tokens.length) element.append(make("div", { className: "tokens" }, node.tokens.map(tokenSpan)));

  const alike = Map.groupBy(node.ends, (end) => JSON.stringify({ ...end, id: "" }));
  for (const ends of alike.values()) element.append(endBox(ends, chosenId));

  const branches = make("div", { className: "branches" }, node.branches.map((branch) => treeNode(branch, chosenId)));
  branches.style.setProperty("--needed", `${countLeaves(node) * LEAF_WIDTH}px`);
  element.append(branches);
  return element;
}

function treeView(root, strings, chosenId) {
  treeStrings = strings;
  return make("section", { id: "tree" }, colourScale(), root ? treeNode(root, chosenId) : []);
}
