// Two episodes side by side. What they share comes once, and the place where they part is marked.

const SHARED_IN_SIGHT = 3; // the last so many parts of what they share
const MARKED_CHARS = 60;

// A part's texts, in the order of reading. A turn's rewards and its number of tokens make no difference.
const textsOf = ({ element, message }) => (message ? [...element.querySelectorAll(".text, .call > :is(b, p), dt")] : [element]);

function isSamePart(left, right) {
  const key = (part) => JSON.stringify([part.message?.role, textsOf(part).map((each) => each.textContent)]);
  return key(left) === key(right);
}

function sharedLength(left, right, isSame) {
  let length = 0;
  while (length < Math.min(left.length, right.length) && isSame(left[length], right[length])) length += 1;
  return length;
}

// Marks the element's text from `place` on, up to the end of that line.
function markFrom(element, place) {
  const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (nodes.nextNode() && place >= nodes.currentNode.length) place -= nodes.currentNode.length;
  const node = nodes.currentNode;
  if (!(node instanceof Text) || !node.length) return;

  const rest = node.splitText(betweenCharacters(node.data, place));
  rest.splitText(betweenCharacters(rest.data, Math.min(MARKED_CHARS, rest.data.match(/^\n*.*/)[0].length)));
  const mark = make("mark", {}, rest.data);
  rest.replaceWith(mark);
  if (mark.closest(".middle")) unfold(element, true);
}

function markFirstDifference(left, right) {
  const texts = [left, right].map(textsOf);
  const index = sharedLength(...texts, (one, other) => one.textContent === other.textContent);
  const differing = texts.map((own) => own[index]);
  const contents = differing.map((element) => element?.textContent ?? "");
  let place = sharedLength(...contents, (one, other) => one === other);
  place -= contents[0].slice(Math.max(0, place - 20), place).match(/\w*$/)[0].length; // from the start of the word
  for (const [side, element] of differing.entries()) {
    if (place < contents[side].length) markFrom(element, place);
  }
}

function sharedView(parts) {
  const elements = parts.map((part) => part.element);
  const earlier = elements.length > SHARED_IN_SIGHT + 1 ? elements.splice(0, elements.length - SHARED_IN_SIGHT) : [];
  const count = parts.slice(0, earlier.length).filter((part) => part.message).length;
  const fold = earlier.length ? folded(`${counted(count, "earlier message")} that both share`, earlier) : [];
  return make("div", { className: "messages shared" }, fold, elements);
}

function sideBySideView(episodes, labels) {
  const view = make("div", { className: "conversation side-by-side" });
  const parts = episodes.map(conversationParts);
  // "Branch 1 of 2" and "Branch 1 of 3" may well begin with the same messages.
  const headings = parts.map((own) => (isSamePart(parts[0][0], parts[1][0]) || own[0].message ? [] : own.slice(0, 1)));
  for (const [side, own] of parts.entries()) own.splice(0, headings[side].length);
  const shared = sharedLength(...parts, isSamePart);
  const [left, right] = parts.map((own) => own[shared]);
  if (left?.message && right?.message) markFirstDifference(left, right);

  // A shared turn is shown once, so what it earned in one episode must not pass for both.
  for (const [index, part] of parts[0].slice(0, shared).entries()) {
    const tags = [part, parts[1][index]].map(({ element }) => [...element.querySelectorAll("header .tag")]);
    const [ours, theirs] = tags.map((own) => own.map((each) => each.textContent).join(", ") || "nothing");
    if (ours === theirs) continue;
    for (const each of tags[0]) each.remove();
    part.element.querySelector("header").append(tag(`first: ${ours}`), tag(`second: ${theirs}`));
  }

  const heads = [];
  const columns = [];
  for (const [side, episode] of episodes.entries()) {
    const label = labels[side];
    const own = [...headings[side], ...parts[side].slice(shared)].map((part) => part.element);
    const column = make("div", { className: "column" }, make("h3", { className: "side" }, label.textContent ?? label));
    const messages = make("div", { className: "messages" }, own.length ? own : remark("It has no further message."));
    column.append(messages, scoreView(column, episode));
    columns.push(column);
    heads.push(make("div", { className: "head" }, make("h3", {}, label), episodeFacts(episode), turnMap(column, episode)));
  }

  const parting = left || right ? (shared ? "Here they part" : "They differ from the start") : "Their messages are the same";
  const line = make("div", { className: "parting" }, make("span", {}, parting));
  view.append(
    make("div", { className: "columns" }, heads),
    sharedView(parts[0].slice(0, shared)),
    line,
    make("div", { className: "columns" }, columns),
  );
  if (view.querySelector(".unfold, details")) line.append(unfoldAllButton(view));
  return view;
}
