// Line charts, whose values can be read with a pointer or with the arrow keys.
// A curve is { name, colour, points }, and may have a `dash` pattern.

const COLOURS = ["#3b7dd8", "#e07b24", "#2a9d68", "#c9456b", "#8a63d2", "#1f9fb3", "#a08a1c", "#7b8794"];
const MAX_POINTS = 400; // of a line. With more steps, it goes through means, and a band shows their range.
const MAX_DOTTED_POINTS = 19; // a curve with so few points gets a dot on each
const MAX_INTERVALS = 4; // between the lines of the value axis
const CHART = { width: 300, height: 110 };
const PLOT = { right: 292, top: 8, bottom: 92 }; // the area inside the axes. Its left edge follows the labels.
const LABEL_CHARACTER_WIDTH = 6.5;

// A metric's points in lines of metrics.jsonl.
function curvePoints(metrics, phase, metric) {
  const lines = metrics.filter((line) => line.phase === phase && typeof line[metric] === "number");
  return lines.map((line) => ({ step: line.step, value: line[metric] }));
}

const lowest = (values) => values.reduce((left, right) => Math.min(left, right));
const highest = (values) => values.reduce((left, right) => Math.max(left, right));
const stepsPerPoint = (curve) => Math.ceil(curve.points.length / MAX_POINTS);

// Round values that enclose the range.
function ticksFor(low, high) {
  if (high - low <= 1e-9 * Math.abs(high)) return [high];
  const power = 10 ** Math.floor(Math.log10((high - low) / MAX_INTERVALS));
  const ends = (gap) => [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  const gap = [1, 2, 5, 10, 20].map((factor) => factor * power).find((each) => ends(each)[1] - ends(each)[0] <= MAX_INTERVALS);
  const [first, last] = ends(gap);
  return Array.from({ length: last - first + 1 }, (_, place) => (first + place) * gap);
}

// The ranges of the curves, and the conversions between their values and the chart's coordinates.
function fitAxes(curves) {
  const points = curves.flatMap((curve) => curve.points);
  const steps = unique(points.map((point) => point.step)).sort((left, right) => left - right);
  const values = points.map((point) => point.value);
  const ticks = ticksFor(lowest(values), highest(values));
  const [firstStep, lastStep, low, high] = [steps[0], steps.at(-1), ticks[0], ticks.at(-1)];

  // Values that lie close together need more digits to be told apart.
  const closeness = high > low ? Math.max(-low, high) / (high - low) : 1;
  const digits = 3 + Math.max(0, Math.round(Math.log10(closeness)));
  const format = (value) => formatDigits(value, digits);
  const left = 8 + LABEL_CHARACTER_WIDTH * Math.max(3, ...ticks.map((tick) => format(tick).length));
  return {
    steps,
    firstStep,
    lastStep,
    ticks,
    left,
    format,
    x: (step) => left + ((PLOT.right - left) * (step - firstStep)) / (lastStep - firstStep || 1),
    y: (value) => PLOT.bottom - (PLOT.bottom - PLOT.top) * (high > low ? (value - low) / (high - low) : 0.5),
    stepAt: (x) => firstStep + ((lastStep - firstStep) * (x - left)) / (PLOT.right - left),
  };
}

function drawAxes(svg, axes) {
  for (const value of axes.ticks) {
    const y = axes.y(value);
    draw(svg, "line", { x1: axes.left, x2: PLOT.right, y1: y, y2: y });
    draw(svg, "text", { class: "tick", x: axes.left - 4, y: y + 3, "text-anchor": "end" }, axes.format(value));
  }

  const labelY = CHART.height - 4;
  draw(svg, "text", { x: axes.left, y: labelY }, `step ${axes.firstStep}`);
  if (axes.lastStep > axes.firstStep) {
    draw(svg, "text", { x: PLOT.right, y: labelY, "text-anchor": "end" }, axes.lastStep);
  }
}

function drawCurve(svg, axes, curve) {
  const size = stepsPerPoint(curve);
  const parts = [...Map.groupBy(curve.points, (_, place) => Math.floor(place / size)).values()];
  const corners = (summary) =>
    parts.map((part) => `${axes.x(meanOf(part.map(({ step }) => step)))},${axes.y(summary(part.map(({ value }) => value)))}`);

  if (size > 1) draw(svg, "polygon", { fill: curve.colour, points: [...corners(highest), ...corners(lowest).reverse()].join(" ") });
  draw(svg, "polyline", { stroke: curve.colour, "stroke-dasharray": curve.dash ?? "none", points: corners(meanOf).join(" ") });
  if (curve.points.length > MAX_DOTTED_POINTS) return;
  for (const point of curve.points) {
    draw(svg, "circle", { cx: axes.x(point.step), cy: axes.y(point.value), r: 2, fill: curve.colour });
  }
}

// What the drawing does not say by itself.
function chartNotes(curves, marks) {
  const most = highest(curves.map(stepsPerPoint));
  const notes = most > 1 ? [`Lines are means of up to ${most} steps, and bands their range. The figures are one step's.`] : [];
  if (marks.length) notes.push("Dashed: a roll-back.");
  return notes.length ? [make("p", { className: "chart-note" }, notes.join(" "))] : [];
}

// The place in `steps` of the one that is nearest to `step`.
function nearestPlace(steps, step) {
  const distances = steps.map((other) => Math.abs(other - step));
  return distances.indexOf(lowest(distances));
}

// A curve's name, and its value near a step. The colour is on a sample of its line, since as text it would be faint.
function legendEntry(curve, step, format) {
  const point = curve.points[nearestPlace(curve.points.map((other) => other.step), step)];
  const entry = make("span", {});
  const sample = draw(entry, "svg", { viewBox: "0 0 16 8", "aria-hidden": "true" });
  draw(sample, "polyline", { stroke: curve.colour, "stroke-dasharray": curve.dash ?? "none", points: "0,4 16,4" });
  entry.append(`${curve.name} `, make("b", {}, format(point.value)), point.step === step ? "" : ` (at ${point.step})`);
  return entry;
}

function placeAfterKey(key, place, last) {
  const moves = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10 };
  const move = { ...moves, Home: -last, End: last }[key];
  return move === undefined ? null : Math.max(0, Math.min(last, place + move));
}

const readSteps = new Map(); // by a chart's title: the step that keys or a finger have moved to, which news must not reset

// A chart of those curves that have points, or nothing if none has. Each of `rollBacks` is { step, label }.
function chart(title, allCurves, rollBacks = []) {
  const curves = allCurves.filter((curve) => curve.points.length);
  if (!curves.length) return [];

  const axes = fitAxes(curves);
  const figure = make("figure", {}, make("figcaption", {}, title));
  const svg = draw(figure, "svg", {
    viewBox: `0 0 ${CHART.width} ${CHART.height}`,
    tabindex: 0,
    role: "slider",
    "aria-label": title,
    "aria-valuemin": axes.firstStep,
    "aria-valuemax": axes.lastStep,
    "data-key": title,
  });
  drawAxes(svg, axes);
  const cursor = draw(svg, "line", { class: "cursor", y1: PLOT.top, y2: PLOT.bottom });
  const marks = rollBacks.filter(({ step }) => step >= axes.firstStep && step <= axes.lastStep);
  for (const { step } of marks) {
    draw(svg, "line", { class: "roll-back", x1: axes.x(step), x2: axes.x(step), y1: PLOT.top, y2: PLOT.bottom });
  }
  for (const curve of curves) drawCurve(svg, axes, curve);
  const legend = figure.appendChild(make("div", { className: "key" }));
  figure.append(...chartNotes(curves, marks));

  function read(place) {
    const step = axes.steps[place];
    const entries = curves.map((curve) => legendEntry(curve, step, axes.format));
    for (const mark of marks) if (mark.step === step) entries.push(make("span", { className: "bad" }, mark.label));
    legend.replaceChildren(...entries, make("span", { className: "context" }, `at ${step}`));
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, axes.x(step));
    svg.setAttribute("aria-valuenow", step);
    svg.setAttribute("aria-valuetext", `step ${step}: ${entries.map((entry) => entry.textContent).join(", ")}`);
  }

  const last = axes.steps.length - 1;
  const restingPlace = () => nearestPlace(axes.steps, readSteps.get(title) ?? axes.lastStep);
  function restAt(place) {
    if (place === last) readSteps.delete(title);
    else readSteps.set(title, axes.steps[place]);
    read(place);
  }

  svg.onpointerleave = () => read(restingPlace());
  svg.onpointerdown = svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect();
    const place = nearestPlace(axes.steps, axes.stepAt((CHART.width * (event.clientX - box.left)) / box.width));
    if (event.pointerType === "mouse") read(place);
    else restAt(place); // a finger hides the chart, and must be lifted to read it
  };
  svg.onkeydown = (event) => {
    const place = event.altKey ? null : placeAfterKey(event.key, restingPlace(), last);
    if (place === null) return;
    event.preventDefault();
    restAt(place);
  };
  read(restingPlace());
  return [figure];
}
