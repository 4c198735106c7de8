// One episode as a conversation: its messages in order, branch by branch, and then its reward.
// report/conversations.py makes the data.

const FOLD = { lines: 16, chars: 1600 }; // a text is folded if it has more of either
const KEPT = { head: { lines: 8, chars: 700 }, tail: { lines: 4, chars: 300 } }; // of a folded text
const MIN_TURNS_FOR_MAP = 6;
const KEPT_PACKS = 4;
const ROUNDING = 1e-6;

const OUTCOME_CLASSES = { succeeded: "good", failed: "bad" };
const STOP_TEXTS = {
  done: "done",
  turns: "turns (they ran out)",
  length: "length (a reply was cut off)",
  context: "context (no room was left for a reply)",
};

const openPacks = new Map();

// The conversations in what `pack` has made, by their ids.
function unpack(packed) {
  if (!openPacks.has(packed)) openPacks.set(packed, readPack(packed));
  if (openPacks.size > KEPT_PACKS) openPacks.delete(openPacks.keys().next().value);
  return openPacks.get(packed);
}

async function readPack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const content = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  const { texts, episodes } = await new Response(content).json();
  for (const message of episodes.flatMap(messagesOf)) message.text = texts[message.text];
  return new Map(episodes.map((episode) => [episode.id, episode]));
}

const messagesOf = (episode) => episode.branches.flatMap((branch) => branch.messages);
const repliesOf = (episode) => messagesOf(episode).filter((message) => message.turn);
const tag = (label, kind = "") => make("span", { className: `tag ${kind}` }, label);
const remark = (...content) => make("p", { className: "remark" }, ...content);

// A text, of which a long one shows its start and its end until it is unfolded. All of it is in the element.
function textBlock(content, className = "") {
  const block = make("div", { className: `text ${className}` });
  const lines = content.split("\n");
  if (lines.length <= FOLD.lines && content.length <= FOLD.chars) {
    block.append(content);
    return block;
  }

  const headEnd = Math.min(KEPT.head.chars, lines.slice(0, KEPT.head.lines).join("\n").length);
  const tailLength = Math.min(KEPT.tail.chars, lines.slice(-KEPT.tail.lines).join("\n").length);
  const [start, end] = [headEnd, content.length - tailLength].map((place) => betweenCharacters(content, place));
  const middle = make("span", { className: "middle" }, content.slice(start, end));
  const button = make("button", { className: "unfold", onclick: () => unfold(block, !block.matches(".unfolded")) });
  // As an attribute, so that copying the text leaves the label out.
  button.dataset.more = `Show the middle: ${counted(lines.length, "line")} and ${counted(content.length, "character")} in all`;
  block.append(content.slice(0, start), button, middle, content.slice(end));
  unfold(block, false);
  return block;
}

// An emoji takes two places in a string, which must stay together.
const betweenCharacters = (content, place) => place - /[\udc00-\udfff]/.test(content[place] ?? "");

function unfold(block, isOpen) {
  const button = block.querySelector(".unfold");
  block.classList.toggle("unfolded", isOpen);
  button.ariaExpanded = isOpen;
  button.ariaLabel = isOpen ? "Fold" : button.dataset.more;
}

function unfoldAllButton(view) {
  const button = make("button", { className: "unfold-all" }, "Unfold all");
  button.onclick = () => {
    const opens = button.textContent === "Unfold all";
    button.textContent = opens ? "Fold all" : "Unfold all";
    for (const each of view.querySelectorAll(".unfold")) unfold(each.parentElement, opens);
    for (const details of view.querySelectorAll("details")) details.open = opens;
  };
  return button;
}

const folded = (label, ...content) => make("details", {}, make("summary", {}, label), ...content);

function callView(call) {
  const rows = call.arguments.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, textBlock(value, "code"))]);
  const view = make("div", { className: "call" }, make("b", {}, call.name || "A call that could not be read"));
  if (rows.length) view.append(make("dl", {}, rows));
  if (call.error) view.append(make("p", { className: "bad" }, call.error));
  return view;
}

// `showsAdvantage` is for episodes whose turns have different ones.
function messageView(message, showsAdvantage) {
  const { role, name, text, reasoning, calls = [], written, turn, isError } = message;
  const head = make("header", {}, make("b", {}, role));
  if (name) head.append(make("span", {}, name));
  if (isError) head.append(tag("error", "bad"));
  if (turn) {
    head.append(make("span", {}, `turn ${turn.number} · ${counted(turn.tokens, "token")}`));
    if (turn.isCutOff) head.append(tag("cut off", "bad"));
    for (const [term, value] of turn.rewards) head.append(tag(`${term} ${formatSigned(value)}`, `earned ${signClass(value)}`));
    if (showsAdvantage && turn.advantage !== null) head.append(tag(`advantage ${formatSigned(turn.advantage)}`));
  } else if (role === "assistant") {
    head.append(make("span", {}, "given, not sampled here"));
  }

  const view = make("article", { className: "message" }, head);
  view.dataset.role = role;
  if (turn) view.dataset.turn = turn.number;
  if (isError) view.classList.add("error");
  if (reasoning) view.append(textBlock(reasoning, "reasoning"));
  if (text) view.append(textBlock(text, role === "tool" ? "content code" : "content"));
  view.append(...calls.map(callView));
  if (written) view.append(remark("As the model wrote it:"), textBlock(written, "written code"));
  if (view.children.length === 1) view.append(remark("(empty)"));
  return view;
}

// The episode as a list of { element, message }, in the order of reading. Headings and remarks have no message.
function conversationParts(episode) {
  const advantages = repliesOf(episode).map((reply) => reply.turn.advantage);
  const showsAdvantage = unique(advantages.filter((advantage) => advantage !== null)).length > 1;

  const parts = [];
  for (const [index, branch] of episode.branches.entries()) {
    if (episode.branches.length > 1) parts.push({ element: branchHeading(branch, index, episode.branches.length) });

    const own = branch.messages.map((message) => ({ element: messageView(message, showsAdvantage), message }));
    if (branch.repeats) {
      const repeated = own.splice(0, branch.repeats.count).map((part) => part.element);
      const label = `${counted(repeated.length, "message")} as at the start of branch ${branch.repeats.branch}`;
      parts.push({ element: folded(label, repeated) });
    }
    parts.push(...own);
    if (branch.messages.at(-1)?.calls) parts.push({ element: remark("No result is stored for the last turn's calls.") });
  }
  return parts;
}

function branchHeading(branch, index, count) {
  const stop = tag(`stop: ${STOP_TEXTS[branch.stop]}`, branch.stop === "done" ? "" : "bad");
  return make("h3", { className: "branch" }, make("span", {}, `Branch ${index + 1} of ${count}`), stop);
}

function bringIntoSight(element) {
  element.closest("details")?.setAttribute("open", "");
  element.tabIndex = -1;
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: "start" });
}

// A button that brings a turn of `view` into sight.
function turnButton(view, number, className = "") {
  const button = make("button", { className: `turn ${className}` }, String(number));
  button.onclick = () => {
    // Side by side, a turn that both episodes share stands outside either's column.
    const selector = `[data-turn="${number}"]`;
    const message = view.querySelector(selector) ?? view.closest(".side-by-side").querySelector(`.shared ${selector}`);
    bringIntoSight(message);
  };
  return button;
}

// A button for each turn, which shows at a glance where a long episode met errors and earned rewards.
function turnMap(view, episode) {
  const buttons = [];
  for (const branch of episode.branches) {
    let button = null;
    for (const { turn, calls = [], isError } of branch.messages) {
      if (turn) {
        const earned = turn.rewards.reduce((sum, [, value]) => sum + value, 0);
        const isFirst = !button && buttons.length;
        button = turnButton(view, turn.number, `${signClass(earned)} ${isFirst ? "begins-branch" : ""}`);
        button.title = calls.map((call) => call.name).join(", ") || "no call";
        buttons.push(button);
      }
      if (isError || turn?.isCutOff || calls.some((call) => call.error)) button?.classList.add("error");
    }
  }
  if (buttons.length < MIN_TURNS_FOR_MAP) return [];
  const toScore = make("button", { className: "turn", onclick: () => bringIntoSight(view.querySelector(".score")) }, "reward");
  return make("nav", { ariaLabel: "Turns" }, buttons, toScore, remark("A filled turn met an error or was cut off. A coloured one earned a reward."));
}

// What a reader wants to know before reading: the task, how it went, and how long it is.
function episodeFacts(episode) {
  const replies = repliesOf(episode);
  const tokens = replies.reduce((sum, reply) => sum + reply.turn.tokens, 0);
  const sizes = [counted(replies.length, "turn"), counted(tokens, "sampled token")];
  if (episode.branches.length > 1) sizes.push(`${episode.branches.length} branches`);

  const facts = make("div", { className: "facts" });
  if (episode.outcome) facts.append(tag(episode.outcome, `outcome ${OUTCOME_CLASSES[episode.outcome] ?? ""}`));
  facts.append(make("b", {}, `reward ${formatSigned(episode.reward)}`));
  if (episode.advantage !== null) facts.append(make("span", {}, `advantage ${formatSigned(episode.advantage)}`));
  facts.append(make("span", { className: episode.stop === "done" ? "" : "bad" }, `stop: ${STOP_TEXTS[episode.stop]}`));

  const task = `Task ${episode.task}${episode.env && ` of ${episode.env}`}`;
  const view = [facts, remark([task, ...sizes].join(" · "))];
  const tools = unique(episode.branches.flatMap((branch) => branch.tools));
  if (tools.length) view.push(remark(`Tools offered: ${tools.join(", ")}`));
  if (episode.hint) {
    view.push(remark("Only the sampler saw this hint, and no score counts the episode:"), textBlock(episode.hint, "hint"));
  }
  if (episode.outcome === "searched") view.push(remark("A search tried less likely tokens here, and no score counts it."));
  return view;
}

function conversationView(episode) {
  const view = make("div", { className: "conversation" });
  const head = make("div", { className: "head" }, episodeFacts(episode), turnMap(view, episode));
  const parts = conversationParts(episode).map((part) => part.element);
  view.append(head, make("div", { className: "messages" }, parts), scoreView(view, episode));
  if (view.querySelector(".unfold, details")) head.querySelector(".facts").append(unfoldAllButton(view));
  return view;
}
