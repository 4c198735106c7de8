// What the user has chosen stands in the address, after the #. So a link, a reload and Back all show the same.

const SCROLL_REST_MILLISECONDS = 150;

const address = {
  onchange: () => {}, // it may return a promise, until which the page is not drawn
  isDrawn: false,

  get(name) {
    return new URLSearchParams(location.hash.slice(1)).get(name) ?? "";
  },

  // The present address with these changes. An empty value takes its name out.
  with(changes) {
    const state = new URLSearchParams(location.hash.slice(1));
    for (const [name, value] of Object.entries(changes)) {
      if (value) state.set(name, value);
      else state.delete(name);
    }
    return `#${state}`;
  },

  // A step that Back undoes, unless it `amends` the last one, as each further letter of a search does.
  go(changes, amends = false) {
    const target = this.with(changes);
    if (amends) this.amend(changes);
    else if (target !== this.with({})) {
      this.rememberPlace();
      history.pushState(null, "", target);
    }
    return this.onchange();
  },

  // Changes the address alone.
  amend(changes) {
    history.replaceState(history.state, "", this.with(changes));
  },

  rememberPlace() {
    if (this.isDrawn)
      history.replaceState({ ...history.state, scroll: scrollY, focus: wayTo(document.activeElement) }, "");
  },

  // The browser would do this before the page is drawn.
  restorePlace() {
    this.isDrawn = true;
    if (!history.state?.focus) return;
    nodeAt(history.state.focus)?.focus?.({ preventScroll: true });
    scrollTo(0, history.state.scroll);
  },
};

history.scrollRestoration = "manual";
addEventListener("hashchange", async () => {
  address.isDrawn = false;
  await address.onchange();
  address.restorePlace();
});

let scrollTimer;
addEventListener("scroll", () => {
  clearTimeout(scrollTimer);
  scrollTimer = setTimeout(() => address.rememberPlace(), SCROLL_REST_MILLISECONDS);
});
addEventListener("click", ({ target }) => target.closest("a") && address.rememberPlace(), true);
addEventListener("beforeunload", () => address.rememberPlace());
