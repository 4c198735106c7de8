// The comparison's two tables. Their figures come as the texts that the terminal shows.

const STRIP = { width: 130, height: 14, margin: 5 };
const MARK_CLASSES = { running: "good", starting: "good", unfinished: "bad", damaged: "bad", "failed to start": "bad" };

function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

function runLabel(run) {
  const label = (mark) => (mark === "running" ? `running, step ${run.step}` : mark);
  const marks = run.marks.map((mark) => tag(label(mark), MARK_CLASSES[mark] ?? "plain"));
  return keyed(`run ${run.name}`, make("div", { className: "run" }, runLink(run, run.name), marks));
}

// A row's seeds as dots, on a scale that all rows share. They are hollow while the row is not final.
function seedStrip(row, colour, [low, high]) {
  const holder = make("span", { className: "strip" });
  if (!row.results.length) return holder;
  const label = `By seed: ${row.results.map(formatShort).join(", ")}`;
  const svg = draw(holder, "svg", { viewBox: `0 0 ${STRIP.width} ${STRIP.height}`, role: "img" });
  draw(svg, "title", {}, label);
  const x = (value) =>
    STRIP.margin + (STRIP.width - 2 * STRIP.margin) * (high > low ? (value - low) / (high - low) : 0.5);
  const y = STRIP.height / 2;
  draw(svg, "line", { x1: STRIP.margin, x2: STRIP.width - STRIP.margin, y1: y, y2: y });
  for (const value of row.results) {
    draw(svg, "circle", { cx: x(value), cy: y, r: 3.5, stroke: colour, fill: row.isFinal ? colour : "none" });
  }
  return holder;
}

function curveSwitch(row, colours) {
  const checked = colours.has(row);
  const ariaLabel = `Draw the curves of ${row.runs[0].name}`;
  const disabled = !checked && colours.size >= COLOURS.length;
  const box = make("input", { type: "checkbox", checked, disabled, ariaLabel, onchange: () => toggleRow(row) });
  if (checked) box.style.accentColor = colours.get(row);
  return box;
}

// Each of `rows` is { key, cells }. On a narrow screen, a cell stands under its column's name.
function tableSection(id, { title, notes }, header, rows) {
  const cell = (content, column) => {
    const isFigure = typeof content === "string" && /^[-+]?[\d.,]*\d/.test(content) && content.length < 30;
    const element = make("td", { className: isFigure ? "figure" : "" }, content);
    element.classList.toggle("ranked", id === "results" && data.rankedColumns.includes(header[column]));
    element.dataset.label = header[column];
    return element;
  };
  const lines = rows.map(({ key, cells }) => keyed(key, make("tr", {}, cells.map(cell))));
  const head = make(
    "thead",
    {},
    make(
      "tr",
      {},
      header.map((name) => make("th", {}, name)),
    ),
  );
  const table = make("div", { className: "scroll" }, make("table", {}, head, make("tbody", {}, lines)));
  const list = make(
    "ul",
    { className: "notes" },
    notes.map((note) => keyed(note, make("li", {}, note))),
  );
  return make("section", { id }, make("h2", {}, title), rows.length ? table : [], list);
}

function resultsSection(colours) {
  const { header, rows } = data.results;
  const results = data.rows.flatMap((row) => row.results);
  const scale = data.isRate || !results.length ? [0, 1] : [Math.min(...results), Math.max(...results)];
  const stripColumn = header.indexOf("95% over seeds");

  const lines = data.rows.map((row, number) => {
    const runs = make("div", { className: "runs" }, curveSwitch(row, colours), make("div", {}, row.runs.map(runLabel)));
    const strip = seedStrip(row, colours.get(row) ?? "currentColor", scale);
    return { key: oldestRun(row).key, cells: rows[number].with(0, runs).toSpliced(stripColumn, 0, strip) };
  });
  const names = header.toSpliced(stripColumn, 0, `seeds, from ${scale.map(formatShort).join(" to ")}`);
  const section = tableSection("results", data.results, names, lines);
  section.lastChild.before(make("div", { className: "unread" }, data.unread.map(runLabel)));
  return section;
}

function differencesSection() {
  const speaker = (row) => row.runs.find((run) => run.isCounted) ?? row.runs[0];
  const lines = data.differences.rows.map((cells, number) => {
    const row = data.rows[number + 1];
    const verdict = make(
      "span",
      { className: data.toldApart[number] ? "verdict told-apart" : "verdict" },
      cells.at(-1),
    );
    const button = make("button", { onclick: () => openTasksOf(speaker(data.rows[0]), speaker(row)) }, "Tasks");
    button.ariaLabel = `Tasks against ${speaker(row).name}`;
    return { key: oldestRun(row).key, cells: [...cells.with(-1, verdict), button] };
  });
  return tableSection("differences", data.differences, [...data.differences.header, ""], lines);
}

function showTables(colours) {
  const hasRuns = data.rows.length || data.unread.length;
  byId("tables").replaceChildren(
    ...(hasRuns ? [resultsSection(colours)] : []),
    ...(data.differences ? [differencesSection()] : []),
  );
}
