// When a step is rolled back and done again, its ids name other episodes. So a link also says what it was made of.

let lastSeen = "";

// FNV-1a
function digestOf(value) {
  let hash = 0x811c9dc5;
  for (const byte of new TextEncoder().encode(JSON.stringify(value))) hash = Math.imul(hash ^ byte, 0x01000193);
  return (hash >>> 0).toString(36);
}

const saidIn = (episode) =>
  messagesOf(episode).map(({ role, text, calls }) => [role, text, calls?.map((call) => [call.name, call.arguments])]);

// The elements to show for these episodes: their `view`, unless the link was to others that had their ids.
// `scope` is whatever else it takes to name them.
function asLinked(episodes, view, scope = "") {
  const named = digestOf([scope, episodes.map((episode) => episode.id)]);
  const seen = `${named}.${digestOf(episodes.map(saidIn))}`;
  const linked = address.get("seen");
  const accept = () => {
    lastSeen = seen;
    address.amend({ seen });
  };

  if (linked === seen || !linked.startsWith(`${named}.`)) {
    accept();
    return [view];
  }
  if (linked === lastSeen) {
    accept();
    return [
      make("p", { className: "notice", role: "status" }, "The step was done again. This is what it gave now."),
      view,
    ];
  }

  const button = make("button", {}, "Show what it gave now");
  const notice = make(
    "p",
    { className: "notice" },
    "The episode of this link is gone: its step was done again. ",
    button,
  );
  button.onclick = () => {
    accept();
    notice.replaceWith(view);
  };
  return [notice];
}
