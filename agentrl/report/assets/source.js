// Where a page's data comes from: the file itself or, under `agentrl watch`, the server.

const POLL_MILLISECONDS = 2000;
const AWAY = "agentrl watch does not answer, so this page may be out of date. It goes on when the server is back.";

const embedded = JSON.parse(byId("data").textContent);
const isLive = embedded === null;
let data = embedded;

const troubles = new Map(); // by resource: why the last request for it failed
let shownTrouble = "";
let hasMissedNews = false; // whether a request got no answer since the page was last drawn

function showTroubles() {
  const text = unique([...troubles.values(), data?.trouble].filter(Boolean)).join(" ");
  if (text === shownTrouble) return;
  shownTrouble = text;
  const isRefused = troubles.get("data") && troubles.get("data") !== AWAY;
  byId("trouble").replaceChildren(
    text,
    ...(isRefused ? [" ", make("a", { href: "/" }, "See what is watched now.")] : []),
  );
}

// The server's answer, or null if it has nothing new or fails. A failure is shown until that request succeeds.
async function ask(resource, parameters) {
  try {
    const response = await fetch(`${resource}?${new URLSearchParams(parameters)}`);
    const body = await response.text();
    for (const [other, trouble] of troubles) if (trouble === AWAY) troubles.delete(other);
    troubles.set(resource, response.ok ? "" : body);
    return response.ok && body ? JSON.parse(body) : null;
  } catch {
    troubles.set(resource, AWAY);
    hasMissedNews = true;
    return null;
  } finally {
    showTroubles();
  }
}

// A redraw would break a click, or the selecting of text.
let pointerRest = Promise.resolve();
addEventListener("pointerdown", () => {
  pointerRest = new Promise((resolve) => {
    const ends = new AbortController();
    const end = () => {
      ends.abort();
      setTimeout(resolve); // after the click
    };
    for (const kind of ["pointerup", "pointercancel", "contextmenu", "change", "blur"]) {
      addEventListener(kind, end, { signal: ends.signal });
    }
    addEventListener("pointermove", ({ buttons }) => buttons || end(), { signal: ends.signal });
  });
});

// Calls `show` once there is `data`, whenever it changes, and when the server is back. It may return a promise.
// Returns a function that asks for news at once.
function follow(show, parameters = () => ({})) {
  let isFirst = true;
  async function draw() {
    const restores = isFirst;
    isFirst = false;
    await keepingPlace(show);
    if (restores) address.restorePlace();
  }
  if (!isLive) {
    draw();
    return () => {};
  }

  let timer;
  let latestRequest = 0;
  async function poll() {
    clearTimeout(timer);
    const request = ++latestRequest;
    const news = await ask("data", { known: hasMissedNews ? "" : (data?.version ?? ""), ...parameters() });
    await pointerRest;
    if (request !== latestRequest) return;
    timer = setTimeout(poll, POLL_MILLISECONDS);
    if (!news) return;
    data = news;
    hasMissedNews = false;
    troubles.clear();
    showTroubles();
    draw();
  }
  poll();
  return poll;
}
