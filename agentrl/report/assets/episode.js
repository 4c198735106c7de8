// The open episode, in place of the overview: as a conversation, beside another, or in its group's tree.

const VIEWS = { "": "Conversation", tree: "The group's tree" };
const MAX_OTHER_STEPS = 200; // that are offered for "beside"
const NOT_YET_LOADED = "This is not loaded. It will be, as soon as agentrl watch answers.";

let lastRead = ""; // the episode that the lists mark
let onScreen = { link: "", content: "" }; // it is not drawn again while these stay, or its unfolded texts would close
let latestRequest = 0;

const readerLink = () => ["episode", "beside", "view"].map((name) => address.get(name)).join(" ");
const rolloutNumber = (episodeId) => episodeId.split("-").at(-1);

// A step that Back undoes. `depth` counts the steps since the overview.
function openReader(changes) {
  const depth = address.get("episode") ? history.state?.depth : 0;
  const before = location.hash;
  address.go({ beside: "", view: "", ...changes });
  if (location.hash !== before) history.replaceState({ depth: depth + 1 }, "");
  scrollTo(0, 0);
  byId("episode-name").focus({ preventScroll: true });
}

function leaveReader() {
  if (history.state?.depth) return history.go(-history.state.depth);
  address.go({ episode: "", beside: "", view: "", seen: "" }); // it was opened by a link
  scrollTo(0, 0);
}

// The conversations of the episode's group by their ids, or why they are not here.
async function loadGroup(episodeId) {
  const group = groupOf(episodeId);
  const packed = isLive ? (await ask("conversations", { group }))?.pack : data.packs[data.packOfGroup[group]];
  if (isLive && !packed) return NOT_YET_LOADED;

  const episodes = [...(packed ? (await unpack(packed)).values() : [])].filter(({ id }) => groupOf(id) === group);
  if (episodes.some(({ id }) => id === episodeId)) return new Map(episodes.map((episode) => [episode.id, episode]));
  if (isLive) return `The run has no episode ${episodeId} now.`;
  if (!rows.some((row) => row.id === episodeId)) return `This file has no episode ${episodeId}.`;
  return `This file leaves out the messages of ${episodeId}, to stay small. ${howToSee(episodeId)}`;
}

const howToSee = (id) => `See it with \`agentrl watch RUN\`, or with \`agentrl replay RUN --episode ${id}\`.`;

async function loadTree(episodeId) {
  const group = groupOf(episodeId);
  if (isLive) return (await ask("tree", { group })) ?? NOT_YET_LOADED;
  if (Object.hasOwn(data.trees, group)) return { tree: data.trees[group] };
  return `This file leaves out the tokens of the group ${group}, to stay small. ${howToSee(group)}`;
}

function describe(row) {
  const place = row.phase === "eval" ? `held-out, step ${row.step}` : `step ${row.step}, rollout ${rolloutNumber(row.id)}`;
  return `${place}: ${[formatSigned(row.reward), row.outcome].join(" ").trim()}`;
}

// The other episodes of its group, and one of the same task from each other step.
function offerOthers(episodeId) {
  const own = rows.find((row) => row.id === episodeId);
  const isSameTask = (row) => ["phase", "env", "task", "question"].every((key) => row[key] === own[key]);
  const others = own ? rows.filter((row) => row !== own && isSameTask(row) && isWhole(row)) : [];
  const groups = Map.groupBy(others, (row) => groupOf(row.id));
  const members = groups.get(groupOf(episodeId)) ?? [];
  groups.delete(groupOf(episodeId));

  const every = Math.ceil(groups.size / MAX_OTHER_STEPS);
  const elsewhere = [...groups.values()].map(([first]) => first).filter((_, place) => place % every === 0);
  const labels = new Map([...members, ...elsewhere].map((row) => [row.id, describe(row)]));
  const chosen = address.get("beside");
  byId("beside").replaceChildren(); // the same ids may have other rewards now
  offer(byId("beside"), unique(["", ...labels.keys(), chosen]), chosen, (id) => labels.get(id) ?? (id || "nothing"));
  byId("beside-label").hidden = byId("beside").options.length === 1 || address.get("view") === "tree";
}

function showRollouts(group, episodeId) {
  const members = group instanceof Map && group.size > 1 && !address.get("beside") ? [...group.values()] : [];
  const buttons = members.map(({ id, reward, outcome }) => {
    const label = [`${rolloutNumber(id)}: `, make("b", { className: OUTCOME_CLASSES[outcome] ?? "" }, formatSigned(reward))];
    if (isAided({ outcome })) label.push(` ${outcome}`);
    const button = choice(id, label, id === episodeId, () => openReader({ episode: id, view: address.get("view") }));
    return Object.assign(button, { title: outcome });
  });
  byId("rollouts").replaceChildren(...(buttons.length ? [remark("Rewards in its group"), ...buttons] : []));
}

// The addresses in the list that the episode was opened from.
function currentList() {
  if (address.get("beside")) return tasksThat(chosenChange()).map(pairAddress);
  return listedRows().map((row) => ({ episode: row.id, beside: "" }));
}

// Going through a list is one step, so that Back leads to the overview.
function showPlaceInList() {
  const list = currentList();
  const place = list.findIndex(({ episode, beside }) => episode === address.get("episode") && beside === address.get("beside"));
  byId("position").textContent = place < 0 ? "" : `${formatCount(place + 1)} of ${formatCount(list.length)}`;
  for (const [id, by] of [["earlier", -1], ["later", 1]]) {
    const target = place >= 0 && list[place + by];
    byId(id).ariaDisabled = !target;
    byId(id).onclick = () => target && address.go(target, true).then(() => scrollTo(0, 0));
  }
}

function showReaderControls(ids) {
  byId("episode-name").textContent = ids.join(" and ");
  const buttons = Object.entries(VIEWS).map(([view, label]) =>
    choice(label, label, view === address.get("view"), () => address.go({ view, beside: "" }, true)),
  );
  byId("views").replaceChildren(...buttons);
  showPlaceInList();
}

function sideLabel(episode) {
  const [phase, step] = episode.id.split("-");
  const label = phase === "eval" ? `Step ${step}, held-out` : `Step ${step}, rollout ${rolloutNumber(episode.id)}`;
  return pageLink({ episode: episode.id, beside: "" }, label, () => openReader({ episode: episode.id }));
}

function readerView(episodes, tree) {
  if (tree) return treeView(tree.tree, tree.strings ?? data.strings, episodes[0].id);
  return episodes.length > 1 ? sideBySideView(episodes, episodes.map(sideLabel)) : conversationView(episodes[0]);
}

async function showReader() {
  const request = ++latestRequest;
  const link = readerLink();
  const ids = [address.get("episode"), address.get("beside")].filter(Boolean);
  lastRead = ids[0];
  showReaderControls(ids);
  if (onScreen.link !== link) {
    onScreen = { link: "", content: "" };
    byId("episode").replaceChildren();
    for (const viewer of viewers.values()) viewer.panel.hidden = true;
  }

  const isTree = address.get("view") === "tree";
  const [tree, ...groups] = await Promise.all([isTree ? loadTree(ids[0]) : null, ...ids.map(loadGroup)]);
  if (request !== latestRequest || link !== readerLink()) return;

  const absences = unique([...groups, tree].filter((each) => typeof each === "string"));
  if (onScreen.link === link && absences.includes(NOT_YET_LOADED)) return; // the banner says that it may be out of date
  const episodes = absences.length ? [] : groups.map((group, side) => group.get(ids[side]));
  const content = JSON.stringify([absences, episodes, tree]);

  keepingPlace(() => {
    showRollouts(groups[0], ids[0]);
    if (onScreen.content !== content || document.activeElement !== byId("beside")) offerOthers(ids[0]);
    if (onScreen.content === content) return;
    onScreen = { link, content };
    const notices = absences.map((absence) => make("p", { className: "notice" }, withCode(absence)));
    byId("episode").replaceChildren(...(notices.length ? notices : asLinked(episodes, readerView(episodes, tree))));
  });
}

function addReaderControls() {
  byId("leave").onclick = leaveReader;
  byId("beside").oninput = () => address.go({ beside: byId("beside").value }, true);
}
