// The reader's place, which must outlast the elements that it is in: the focus, selected text and inner scrolling.

// The way to a node, from the nearest element with an id or a `data-key`. It also finds a node that replaces it.
function wayTo(node) {
  const steps = [];
  for (; node.parentElement && !node.id && !node.dataset?.key; node = node.parentElement) {
    steps.unshift([...node.parentElement.childNodes].indexOf(node));
  }
  const holder = node.closest?.("[id]");
  const selector = holder ? `#${CSS.escape(holder.id)}` : ":root";
  const key = !node.id && node.dataset?.key;
  return { selector: key ? `${selector} [data-key="${CSS.escape(key)}"]` : selector, steps };
}

const nodeAt = (way) => way.steps.reduce((node, step) => node?.childNodes[step], document.querySelector(way.selector));

// A function that later gives the node or, once that is gone, what has taken its place.
function tracking(node) {
  const way = wayTo(node);
  return () => (node.isConnected ? node : nodeAt(way));
}

function holdFocus() {
  const focused = document.activeElement;
  const now = tracking(focused);
  return () => {
    if (!focused.isConnected && now()?.nodeName === focused.nodeName) now().focus({ preventScroll: true });
  };
}

function holdSelection() {
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = getSelection();
  if (isCollapsed) return () => {};
  const ends = [anchorNode, focusNode];
  const trackers = ends.map(tracking);
  return () => {
    if (ends.every((end) => end.isConnected)) return;
    const now = trackers.map((tracker) => tracker());
    const isLike = (end, side) => end.nodeName === now[side]?.nodeName && end.textContent === now[side].textContent;
    if (ends.every(isLike)) getSelection().setBaseAndExtent(now[0], anchorOffset, now[1], focusOffset);
  };
}

const scrolledElements = new Set();
addEventListener("scroll", ({ target }) => target instanceof Element && scrolledElements.add(target), true);

function holdScroll(element) {
  const { scrollLeft, scrollTop } = element;
  const now = tracking(element);
  return () => {
    if (element.isConnected || !(now() instanceof Element)) return;
    now().scrollTo(scrollLeft, scrollTop);
    scrolledElements.add(now());
  };
}

// Redraws any part of the page, and returns what `redraw` does. Give a `data-key` to each element that may move.
function keepingPlace(redraw) {
  for (const element of scrolledElements) if (!element.isConnected) scrolledElements.delete(element);
  const restorers = [holdFocus(), holdSelection(), ...[...scrolledElements].map(holdScroll)];
  const result = redraw();
  for (const restore of restorers) restore();
  return result;
}
