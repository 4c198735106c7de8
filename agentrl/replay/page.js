"use strict";
// Text from the run reaches the page only as text nodes and titles. Nothing here parses it as HTML.
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const text = (number) => data.strings[number];
const count = (n) => n.toLocaleString("en");
const signed = (x) => (x === null ? "" : (x > 0 ? "+" : "") + x.toFixed(2));
const tone = (x) => (x > 0 ? "good" : x < 0 ? "bad" : "");
const short = (x) => (x !== 0 && Math.abs(x) < 0.001 ? x.toExponential(1) : String(+x.toPrecision(3)));
const groupOf = (id) => id.slice(0, id.lastIndexOf("-"));

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) element.append(child);
  return element;
}

// Learning curves

const COLOURS = ["#3b7dd8", "#e07b24", "#2a9d68", "#c9456b", "#8a63d2", "#1f9fb3", "#a08a1c", "#7b8794"];
const MOST_POINTS = 400;

function draw(parent, tag, attributes, label = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = label;
  return parent.appendChild(element);
}

function points(phase, key) {
  const all = data.metrics.filter((m) => m.phase === phase && typeof m[key] === "number");
  const size = Math.ceil(all.length / MOST_POINTS);
  return Array.from({ length: size && Math.ceil(all.length / size) }, (_, i) => {
    const part = all.slice(i * size, (i + 1) * size);
    return [part.at(-1).step, part.reduce((sum, m) => sum + m[key], 0) / part.length];
  });
}

function chart(title, phase, keys) {
  const series = keys.map((key) => ({ key, points: points(phase, key) })).filter((s) => s.points.some((p) => p[1]));
  if (!series.length) return;
  const range = (axis) => [Math.min, Math.max].map((f) => f(...series.flatMap((s) => s.points.map((p) => p[axis]))));
  const [[left, right], [low, high]] = [range(0), range(1)];
  const x = (step) => 44 + (248 * (step - left)) / (right - left || 1);
  const y = (value) => 92 - 84 * (high > low ? (value - low) / (high - low) : 0.5);
  const figure = make("figure", {}, make("figcaption", {}, title));
  const svg = draw(figure, "svg", { viewBox: "0 0 300 110", role: "img", "aria-label": title });
  for (const value of new Set([low, (low + high) / 2, high])) {
    draw(svg, "line", { x1: 44, x2: 292, y1: y(value), y2: y(value) });
    draw(svg, "text", { x: 40, y: y(value) + 3, "text-anchor": "end" }, short(value));
  }
  draw(svg, "text", { x: 44, y: 106 }, `step ${left}`);
  if (right > left) draw(svg, "text", { x: 292, y: 106, "text-anchor": "end" }, right);
  const legend = figure.appendChild(make("div", { className: "key" }));
  series.forEach((s, i) => {
    s.colour = COLOURS[i % COLOURS.length];
    draw(svg, "polyline", { stroke: s.colour, points: s.points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") });
    if (s.points.length < 20) for (const [a, b] of s.points) draw(svg, "circle", { cx: x(a), cy: y(b), r: 2, fill: s.colour });
  });
  const read = (step) => {
    const nearest = (s) => s.points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
    const entries = series.map((s) => {
      const entry = make("span", {}, `${s.key.replace(/^reward\/|_accuracy$/, "")} ${short(nearest(s)[1])}`);
      entry.style.color = s.colour;
      return entry;
    });
    legend.replaceChildren(...entries, make("span", { className: "context" }, `at ${nearest(series[0])[0]}`));
  };
  svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect();
    read(left + ((right - left) * ((300 * (event.clientX - box.left)) / box.width - 44)) / 248);
  };
  (svg.onpointerleave = () => read(right))();
  $("charts").append(figure);
}

// A group's rollouts as a tree

const shade = (logprob) => `hsl(${140 * Math.exp(logprob)} 75% 48% / ${0.5 - 0.34 * Math.exp(logprob)})`;
const SHOWN_CONTEXT = 200;

function token([number, logprob]) {
  const whole = text(number);
  if (logprob !== null) {
    const span = make("span", { className: "sampled", title: `log-prob ${logprob}, probability ${short(Math.exp(logprob))}` }, whole);
    span.style.background = shade(logprob);
    return span;
  }
  const span = make("span", { className: "context" }, whole);
  if (whole.length > 2 * SHOWN_CONTEXT) {
    const more = make("button", { onclick: () => span.replaceChildren(whole) }, `show ${count(whole.length - SHOWN_CONTEXT)} more characters`);
    span.replaceChildren(more, whole.slice(-SHOWN_CONTEXT));
  }
  return span;
}

function ending(ends, chosen) {
  const [{ reward, rewards, stop, advantages, battle, failure }] = ends;
  const terms = Object.entries(rewards).filter(([, value]) => value).map(([name, value]) => `${name} ${signed(value)}`);
  const credit = [...new Set(advantages ?? [])].map((value) => make("b", { className: tone(value) }, ` ${signed(value)}`));
  return make(
    "div",
    { className: ends.some((end) => end.id === chosen) ? "end chosen" : "end" },
    make("div", {}, "reward ", make("b", {}, signed(reward)), credit.length ? ", advantage" : "", credit),
    make("div", {}, terms.join(", ")),
    make("div", {}, `${stop} · rollout ${ends.map((end) => end.id.split("-").at(-1)).join(", ")}`),
    failure === undefined ? "" : make("div", { className: "bad" }, text(failure)),
    battle === undefined ? "" : make("button", { onclick: () => play(battle) }, "Play the battle"),
  );
}

const leaves = (node) => node.branches.reduce((sum, branch) => sum + leaves(branch), 0) || 1;

function branch(node, chosen) {
  const alike = Map.groupBy(node.ends, (end) => JSON.stringify([end.rewards, end.stop, end.battle]));
  const element = make(
    "div",
    { className: "node" },
    node.tokens.length ? make("div", { className: "tokens" }, node.tokens.map(token)) : "",
    [...alike.values()].map((ends) => ending(ends, chosen)),
    make("div", { className: "branches" }, node.branches.map((child) => branch(child, chosen))),
  );
  element.dataset.count = node.count === 1 ? "1 rollout" : `${node.count} rollouts`;
  element.style.flexGrow = leaves(node);
  return element;
}

function choose(id) {
  $("battle").hidden = true;
  view.chosen = id;
  const tree = data.trees[groupOf(id)];
  $("group-name").textContent = `Group ${groupOf(id)}`;
  $("gold").textContent = tree ? `task ${tree.task}` + (tree.gold.length ? ` · gold: ${tree.gold.join(" · ")}` : "") : "";
  const absent = `This page leaves out this group's tokens. To see them: agentrl replay RUN --episode ${groupOf(id)}`;
  $("tree").replaceChildren(tree ? branch(tree.root, id) : make("p", {}, absent));
}

// A battle

let timer;

function play(number) {
  const { size, allies, kinds, frames } = JSON.parse(text(number));
  const show = (tick) => {
    $("field").replaceChildren();
    $("field").setAttribute("viewBox", `0 0 ${size} ${size}`);
    const left = [0, 0];
    frames[tick].forEach(([x, y, health], i) => {
      const side = +(i >= allies);
      left[side] += health > 0;
      const unit = draw($("field"), "g", { transform: `translate(${x} ${size - y})`, class: health > 0 ? "unit" : "dead" });
      draw(unit, "title", {}, `${kinds[i]}, health ${health}`);
      draw(unit, "circle", { r: 0.6, fill: COLOURS[side] });
      draw(unit, "text", { y: 0.3 }, kinds[i][0]);
      draw(unit, "rect", { x: -0.7, y: -1, width: (1.4 * health) / frames[0][i][2], height: 0.22, fill: COLOURS[2] });
    });
    $("tick").value = tick;
    $("clock").textContent = `${tick / 2} s · allies (blue) ${left[0]} · enemies ${left[1]}`;
  };
  const run = () => {
    clearInterval(timer);
    show(0);
    timer = setInterval(() => (+$("tick").value < frames.length - 1 ? show(+$("tick").value + 1) : clearInterval(timer)), 160);
  };
  Object.assign($("tick"), { max: frames.length - 1, oninput: () => (clearInterval(timer), show(+$("tick").value)) });
  $("again").onclick = run;
  $("battle").hidden = false;
  $("battle").scrollIntoView({ block: "nearest" });
  run();
}

// The table

const COLUMNS = ["Episode", "Reward", "Advantage", "Task", "Question", "Last reply", "Tools called", "Stop"];
const PAGE = 25;
const view = { rows: [], page: 0, column: 0, direction: 1, chosen: null };
let lower;

function filter() {
  const [step, stop, detailed] = [$("step").value, $("stop").value, $("detailed").checked];
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
    lower ??= data.strings.map((string) => string.toLowerCase());
    const hits = lower.map((string) => string.includes(word)); // once for each distinct text, not for each row
    return (row) => row[0].includes(word) || hits[row[3]] || hits[row[4]] || hits[row[5]] || hits[row[6]];
  });
  view.rows = data.rows.filter(
    (row) =>
      (!step || row[0].split("-")[1] === step) &&
      (!stop || text(row[7]) === stop) &&
      (!detailed || groupOf(row[0]) in data.trees) &&
      words.every((matches) => matches(row)),
  );
  const { column, direction } = view;
  const key = column > 2 ? (row) => text(row[column]) : (row) => row[column] ?? 0;
  if (column) view.rows.sort((a, b) => direction * ((key(a) > key(b)) - (key(a) < key(b))));
  else if (direction < 0) view.rows.reverse();
  turn(0);
}

function line(row) {
  const cells = [row[0], signed(row[1]), signed(row[2]), ...row.slice(3).map(text)];
  const open = () => {
    choose(row[0]);
    turn(view.page);
    $("group-name").scrollIntoView({ block: "nearest" });
  };
  const className = (groupOf(row[0]) in data.trees ? "detailed " : "") + (row[0] === view.chosen ? "chosen" : "");
  const onkeydown = (event) => void (event.key === "Enter" && open());
  const td = (cell, i) => make("td", { title: cell, className: i === 2 ? tone(row[2]) : "" }, cell);
  return make("tr", { className, tabIndex: 0, onclick: open, onkeydown }, cells.map(td));
}

function turn(page) {
  view.page = page;
  const [start, end] = [page * PAGE, Math.min((page + 1) * PAGE, view.rows.length)];
  $("rows").replaceChildren(...view.rows.slice(start, end).map(line));
  $("count").textContent = end ? `${count(start + 1)} to ${count(end)} of ${count(view.rows.length)}` : "no episode matches";
  $("previous").disabled = !page;
  $("next").disabled = end === view.rows.length;
}

// The page

const steps = data.metrics.filter((m) => m.phase === "train");
const keys = (pattern) => [...new Set(data.metrics.flatMap(Object.keys))].filter((key) => pattern.test(key));
document.title = `${data.name} · agentrl`;
$("name").textContent = data.name;
$("summary").textContent = `${count(steps.length)} steps · ${count(data.total)} episodes` + (data.filtered ? " chosen by a filter" : "");
$("warnings").append(...data.warnings.slice(0, 6).map((warning) => make("li", {}, warning)));
if (data.warnings.length > 6) $("warnings").append(make("li", {}, `${count(data.warnings.length - 6)} more warnings are left out.`));

chart("Reward", "train", ["reward", ...keys(/^env\/.*\/reward$/)]);
chart("Reward terms", "train", keys(/^reward\//));
chart("Held-out accuracy", "eval", ["answer_accuracy", "call_accuracy"]);
chart("Held-out reward", "eval", ["reward"]);
chart("Loss", "train", steps.at(-1)?.reward === null ? ["loss"] : []);
chart("Held-out loss", "eval", ["loss"]);
chart("Preference", "train", ["accuracy", "margin"]);
chart("Held-out preference", "eval", keys(/^margin$/).length ? ["accuracy", "margin"] : []);
chart("Critic", "train", ["value_loss", "explained_variance"]);
chart("Entropy and KL", "train", ["entropy", "kl"]);
chart("Without a signal, or unfinished", "train", ["equal_reward_groups", "unfinished"]);
chart("Log-prob gap", "train", ["logprob_gap", "logprob_gap_mean"]);
chart("Warm start", "warm_start", ["loss"]);

for (const probability of [1, 0.7, 0.4, 0.1]) {
  $("scale").appendChild(make("span", {}, String(probability))).style.background = shade(Math.log(probability));
}
COLUMNS.forEach((name, column) => {
  const onclick = () => {
    Object.assign(view, { column, direction: column === view.column ? -view.direction : 1 });
    [...$("columns").children].forEach((th, i) => (th.firstChild.textContent = COLUMNS[i] + (i !== column ? "" : view.direction > 0 ? " ↑" : " ↓")));
    filter();
  };
  $("columns").append(make("th", {}, make("button", { onclick }, name)));
});
for (const stop of new Set(data.rows.map((row) => text(row[7])))) $("stop").append(make("option", {}, stop));
for (const id of ["search", "step", "stop", "detailed"]) $(id).oninput = filter;
$("previous").onclick = () => turn(view.page - 1);
$("next").onclick = () => turn(view.page + 1);

const detailed = data.rows.filter((row) => groupOf(row[0]) in data.trees);
$("left-out").textContent = [
  `The table lists ${count(data.rows.length)} of ${count(data.total)} episodes, and it shows and searches the first ${data.snippet} characters of a text.`,
  `Tokens are included for ${count(detailed.length)} of them, whose ids are blue.`,
  detailed.length < data.total ? "They are spread over the run, groups with unequal rewards first. For others, write the page with --step or --episode." : "",
  steps.length > MOST_POINTS ? `A point of a curve is the mean of ${Math.ceil(steps.length / MOST_POINTS)} steps.` : "",
].join(" ");
const first = detailed.findLast((row) => row[2]) ?? detailed[0];
if (first) choose(first[0]);
filter();
