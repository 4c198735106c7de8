// Helpers for all pages. Text from a run reaches a page only as text nodes and titles, and is never parsed as HTML.

const byId = (id) => document.getElementById(id);
const unique = (values) => [...new Set(values)];
const meanOf = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const formatCount = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

// So many significant digits, but all those before the point.
function formatDigits(value, digits) {
  if (value !== 0 && Math.abs(value) < 0.001) return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
  return String(Number(Math.abs(value) < 10 ** digits ? value.toPrecision(digits) : value.toFixed(0)));
}

const formatShort = (value) => formatDigits(value, 3);

// With two decimals, and more where a small value needs them.
function formatSigned(value) {
  if (value === null) return "";
  const short = formatShort(value);
  const needsMore = /e|\.\d{3}/.test(short);
  return (value > 0 ? "+" : "") + (needsMore ? short : value.toFixed(2));
}

function signClass(value) {
  if (value > 0) return "good";
  if (value < 0) return "bad";
  return "";
}

// A new HTML element. A child is an element, a text, or a list of those.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) element.append(child);
  return element;
}

// A new SVG element, appended to `parent`.
function draw(parent, tag, attributes, label = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = label;
  return parent.appendChild(element);
}

// Gives a <select> these values, and leaves it alone if it has them, since the user may have it open.
function offer(select, values, chosen, label = (value) => value) {
  const present = [...select.options].map((option) => option.value);
  if (JSON.stringify(present) !== JSON.stringify(values)) {
    select.replaceChildren(...values.map((value) => make("option", { value }, label(value))));
  }
  select.value = chosen;
}
