// Links and buttons of the report, which all work by changing the address.

// `act` stands in for going there, so that it can also scroll or move the focus.
function pageLink(changes, content, act = () => address.go(changes)) {
  const link = make("a", { href: address.with(changes) }, content);
  link.onmouseenter = link.onfocus = () => (link.href = address.with(changes)); // the rest of it may have changed
  link.onclick = (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // for a new tab or window
    event.preventDefault();
    act();
  };
  return link;
}

// One of several buttons, of which one is pressed.
function choice(key, label, isChosen, onclick) {
  const button = make("button", { ariaPressed: isChosen, onclick }, label);
  button.dataset.key = key;
  return button;
}

// The page of a list that the address has under `name`. It puts the count and the buttons that turn it in `holder`.
function pageOf(items, size, name, holder) {
  const last = Math.max(1, Math.ceil(items.length / size));
  const page = Math.max(1, Math.min(last, parseInt(address.get(name)) || 1));
  const start = (page - 1) * size;
  const shown = items.slice(start, start + size);

  const turn = (to, ariaLabel, sign) => {
    const exists = to >= 1 && to <= last;
    const onclick = () => exists && address.go({ [name]: to > 1 ? to : "" });
    return make("button", { ariaLabel, ariaDisabled: !exists, onclick }, sign); // `disabled` would drop the focus
  };
  const range = `${formatCount(start + 1)} to ${formatCount(start + shown.length)} of ${formatCount(items.length)}`;
  holder.replaceChildren(
    make("span", { role: "status" }, items.length ? range : "none"),
    turn(page - 1, "Previous page", "‹"),
    turn(page + 1, "Next page", "›"),
  );
  return shown;
}

// A row of a table that opens something, by pointer or by keyboard. Its first cell is a link to it.
function openingRow(key, changes, label, cells) {
  const open = () => {
    row.focus({ preventScroll: true }); // Back leads to it
    openReader(changes);
  };
  const link = pageLink(changes, label, open);
  link.tabIndex = -1;
  const row = make("tr", { tabIndex: 0 }, make("td", {}, link), cells);
  row.dataset.key = key;
  row.classList.toggle("chosen", changes.episode === lastRead);
  row.onclick = () => {
    if (!row.contains(getSelection().anchorNode) || getSelection().isCollapsed) open();
  };
  row.onkeydown = (event) => {
    const neighbour = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[event.key];
    if (event.key === "Enter" || event.key === " ") open();
    else if (neighbour) neighbour.focus();
    else return;
    event.preventDefault();
  };
  return row;
}
