// The whole list is in memory, but only one page of it has tiles, and only tiles in sight load and play.
// The list is filtered when the view changes, not when a clip is decided, so nothing moves under the hand.
"use strict";

const PAGE = 24, RETRY_MS = 1000, MAX_DOWNLOADS = 3;
const FILTERS = {
  all: () => true,
  undecided: (clip) => !clip.decision && !clip.is_rejected,
  rejected: (clip) => clip.is_rejected,
  accepted: (clip) => clip.decision === "accepted",
  replacements: (clip) => clip.is_replacement && clip.round === latestRound,
};

const view = $("#view"), grid = $("#grid");
let clips = [], listed = [], page = 1, latestRound = 0, downloads = new AbortController();
let current = null; // The tile that keys act on.
let saving = Promise.resolve(), unsaved = 0;

// The server

let isWaiting = false;

// Says that the server is away until it is back, and then fetches what could not be fetched.
async function awaitServer() {
  if (isWaiting) return;
  isWaiting = true;
  do {
    report($("#connection"), { isOutage: true }, "The server does not answer. Start `cosmos3 review` again.");
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  } while (await call(".").then(() => false, (error) => error.isOutage));
  isWaiting = false;
  if (!clips.length) load();
  for (const tile of grid.children) if (tile.awaitsServer) download(tile);
}

// What to add to a message about something that failed.
function reasonFor(error) {
  if (!error.isOutage) return error.status === 409 ? `${error.message} Press Refresh.` : error.message;
  awaitServer();
  return "";
}

// The list

async function load() {
  try {
    await saving;
    const reply = await callJson("clips");
    clips = reply.clips;
    latestRound = clips.reduce((latest, clip) => Math.max(latest, clip.round), 0);
    document.title = $("h1").textContent = `Review ${reply.folder}`;
    $("#problem").textContent = "";
    learnLabels();
    list();
    turnTo(pageToResume());
    select(grid.firstElementChild, { preventScroll: true });
  } catch (error) {
    $("#problem").textContent = reasonFor(error);
  }
}

const lowestScore = (clip) => Math.min(Number.MAX_VALUE, ...Object.values(clip.scores));

function inOrder(some) {
  return view.order.value === "score" ? some.toSorted((a, b) => lowestScore(a) - lowestScore(b)) : some;
}

function list() {
  listed = inOrder(clips.filter(FILTERS[view.show.value]).filter(searchFor(view.search.value)));
  const counted = listed.length === 1 ? "1 matches" : `${listed.length.toLocaleString("en")} match`;
  $("#matches").textContent = view.show.value === "all" && !view.search.value.trim() ? "" : counted;
}

// Clips that have left the list pull later ones forward. So the page follows its first clip, and none is skipped.
function pageToResume() {
  const place = new URLSearchParams(location.hash.slice(1));
  const ordered = inOrder(clips), first = ordered.findIndex((clip) => clip.name === place.get("first"));
  const earlier = new Set(ordered.slice(0, Math.max(first, 0)));
  const position = listed.filter((clip) => earlier.has(clip)).length;
  return Math.min(place.get("page") ?? 1, Math.floor(position / PAGE) + 1);
}

const lastPage = () => Math.max(Math.ceil(listed.length / PAGE), 1);

function turnTo(wanted) {
  page = Math.min(Math.max(Math.trunc(wanted) || 1, 1), lastPage());
  downloads.abort();
  downloads = new AbortController();
  inSight.disconnect();
  for (const media of grid.querySelectorAll("[src]")) {
    URL.revokeObjectURL(media.src);
    media.removeAttribute("src");
    media.load?.(); // Frees its decoder now. A browser allows only so many.
  }
  grid.className = view.size.value;
  grid.replaceChildren(...listed.slice((page - 1) * PAGE, page * PAGE).map(makeTile));
  $("#empty").hidden = listed.length > 0;
  $("#page").value = page;
  $("#pages").textContent = `of ${lastPage()}`;
  $("#previous").disabled = page === 1;
  $("#next").disabled = page === lastPage();
  const place = { ...Object.fromEntries(new FormData(view)), page, first: grid.firstElementChild?.clip.name ?? "" };
  history.replaceState(null, "", `#${new URLSearchParams(place)}`);
  mark(grid.firstElementChild);
  showDecisions();
}

function turnBy(step) {
  if (page + step < 1 || page + step > lastPage()) return false;
  turnTo(page + step);
  scrollTo(0, 0);
  select(grid.firstElementChild, { preventScroll: true });
  return true;
}

// Search. A label, such as `split: valid`, must match whole. Any other word may be a part of a name, prompt or label.

const labelsOf = (clip) => Object.entries(clip.labels).map(([key, value]) => `${key}: ${value}`);
// In lower case, and with one space around each word, so that `includes` finds only whole words.
const spaced = (text) => ` ${text.toLowerCase().replaceAll(":", " : ").trim().replace(/\s+/g, " ")} `;
let knownLabels = [], knownKeys = [];

function learnLabels() {
  for (const clip of clips) {
    clip.spacedLabels = labelsOf(clip).map(spaced);
    clip.text = [clip.name, clip.prompt, ...labelsOf(clip)].join("\n").toLowerCase();
  }
  knownLabels = [...new Set(clips.flatMap((clip) => clip.spacedLabels))].sort((a, b) => b.length - a.length);
  knownKeys = [...new Set(clips.flatMap((clip) => Object.keys(clip.labels)))].map((key) => spaced(`${key}:`));
}

function searchFor(query) {
  const labels = [];
  let rest = spaced(query);
  for (const label of knownLabels) {
    if (!rest.includes(label)) continue;
    labels.push(label);
    rest = rest.replace(label, " ");
  }
  const hasUnknownValue = knownKeys.some((key) => rest.includes(key) && !rest.endsWith(key));
  if (hasUnknownValue) return () => false;
  const words = rest.split(" ").filter(Boolean);
  return (clip) => labels.every((label) => clip.spacedLabels.includes(label)) && words.every((word) => clip.text.includes(word));
}

// Tiles

function makeTile(clip) {
  const tile = Object.assign(copyOf("#tile"), { clip, ariaLabel: clip.name });
  const scores = Object.entries(clip.scores).map(([scorer, score]) => `${+score.toPrecision(3)} for ${scorer}`);
  const facts = [`${clip.is_replacement ? "new seed" : "seed"} ${clip.seed}`, ...labelsOf(clip)].join(" · ");
  $("h2", tile).textContent = clip.name;
  $(".prompt", tile).textContent = clip.prompt;
  $(".facts", tile).textContent = [...scores, facts].join("\n");
  inSight.observe(tile);
  return tile;
}

const inSight = new IntersectionObserver((entries) => {
  for (const { target: tile, isIntersecting } of entries) {
    tile.isInSight = isIntersecting;
    if (isIntersecting) tile.download ??= download(tile);
    playIfInSight(tile);
  }
});

function playIfInSight(tile) {
  const video = $("video", tile);
  if (tile.isInSight) video?.play().catch(() => {}); // It is refused if the page turns meanwhile.
  else video?.pause();
}

// Whole, as a video that streams holds one of the browser's six connections, and decisions would wait for it.
async function download(tile) {
  const { name, sha256, kind } = tile.clip, { signal } = downloads, stage = $(".stage", tile);
  const fail = (textContent) => stage.append(make("p", { textContent }));
  $("p", stage)?.remove();
  tile.awaitsServer = false;
  tile.downloads = (tile.downloads ?? 0) + 1;
  try {
    const file = await call(`media?${new URLSearchParams({ name, sha256 })}`, { signal, priority: "low" });
    if (signal.aborted) return;
    const media = make(kind === "video" ? "video" : "img", { muted: true, loop: true, playsInline: true, alt: name });
    media.onerror = () => fail("This browser cannot show the file.");
    media.src = URL.createObjectURL(file);
    stage.append(media);
    playIfInSight(tile);
  } catch (error) {
    if (signal.aborted) return;
    tile.awaitsServer = error.isOutage && tile.downloads < MAX_DOWNLOADS;
    fail(`The clip did not load. ${reasonFor(error)}`);
  }
}

function toggleFullScreen(tile) {
  if (document.fullscreenElement) document.exitFullscreen();
  else tile.requestFullscreen?.();
}

// Decisions

const undecidedHere = () => [...grid.children].filter((tile) => FILTERS.undecided(tile.clip));

function showDecisions() {
  for (const tile of grid.children) {
    const { decision, is_rejected } = tile.clip;
    tile.className = decision ?? (is_rejected ? "rejected" : "");
    $(".badge", tile).textContent = decision ?? (is_rejected ? "rejected by score" : "");
    for (const button of tile.querySelectorAll("button")) button.ariaPressed = button.value === decision;
  }
  const count = (name) => clips.filter(FILTERS[name]).length.toLocaleString("en");
  const kinds = ["undecided", "rejected", "accepted"].map((name) => `${count(name)} ${name}`);
  $("#counts").textContent = [`${count("all")} ${clips.length === 1 ? "clip" : "clips"}`, ...kinds].join(", ");
  $("#rest").disabled = !undecidedHere().length;
}

// One at a time, in order, so each is worked out only when those before it are saved.
function inTurn(work) {
  unsaved++;
  saving = saving.then(work).finally(() => unsaved--);
  return saving;
}

// A tile changes only once the server has its decision on the disk. Another tab or a scorer may have decided since
// the page loaded, so the server leaves alone each clip that is no longer `only_if`. Resolves to whether it was saved.
async function decide(tiles, verdict, only_if = null) {
  const subjects = tiles.map((tile) => tile.clip);
  const body = JSON.stringify({ clips: subjects.map((clip) => [clip.name, clip.sha256]), verdict, only_if });
  const namesOf = (some) => some[0].name + (some.length > 1 ? ` and ${some.length - 1} more` : "");
  let reply;
  try {
    reply = await callJson("decisions", { method: "POST", body });
  } catch (error) {
    $("#problem").textContent = `The decision on ${namesOf(subjects)} was not saved. ${reasonFor(error)}`;
    for (const tile of tiles) $(".problem", tile).textContent = "Not saved. Decide again.";
    return false;
  }
  subjects.forEach((clip, index) => Object.assign(clip, reply.clips[index]));
  for (const tile of tiles) $(".problem", tile).textContent = "";
  const kept = subjects.filter((clip) => clip.decision !== verdict);
  $("#problem").textContent = kept.length ? `The decision that was made elsewhere on ${namesOf(kept)} stands.` : "";
  showDecisions();
  return true;
}

function toggle(tile, verdict) {
  inTurn(() => (tile.clip.decision === verdict ? decide([tile], null, verdict) : decide([tile], verdict)));
}

function acceptTheRest() {
  const tiles = [...grid.children];
  return inTurn(async () => {
    const rest = tiles.filter((tile) => FILTERS.undecided(tile.clip));
    const isSaved = !rest.length || (await decide(rest, "accepted", "undecided"));
    if (isSaved && tiles[0].isConnected) turnBy(1); // Unless the page has been turned meanwhile.
  });
}

// Keys and clicks

function mark(tile) {
  current?.removeAttribute("aria-current");
  current = tile;
  current?.setAttribute("aria-current", "true");
}

function select(tile, options) {
  mark(tile);
  tile?.focus(options);
}

function move(tile, step) {
  const tiles = [...grid.children], next = tiles[tiles.indexOf(tile) + step];
  if (next) select(next);
  else if (step === 1) turnBy(1);
  else if (step === -1 && turnBy(-1)) select(grid.lastElementChild);
}

const columns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;
const KEYS = {
  arrowleft: (tile) => move(tile, -1),
  arrowright: (tile) => move(tile, 1),
  arrowup: (tile) => move(tile, -columns()),
  arrowdown: (tile) => move(tile, columns()),
  x: (tile) => toggle(tile, "rejected"),
  a: (tile) => toggle(tile, "accepted"),
  f: toggleFullScreen,
  n: () => turnBy(1),
  p: () => turnBy(-1),
  "/": () => view.search.select(),
};

// The search box takes every key, and a menu or the page's number takes the arrows that change it.
function belongsToField({ target, key }) {
  if (target.matches("select")) return key === "ArrowUp" || key === "ArrowDown";
  return target === view.search || (target.matches("input") && key.startsWith("Arrow"));
}

let isArrowInField = false;

// Once a choice is made, all keys go back to the clips. Arrows make a choice at each press, so they stay.
function leaveField() {
  if (!isArrowInField) select(current, { preventScroll: true });
}

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), isArrow = key.startsWith("arrow");
  isArrowInField = isArrow && belongsToField(event);
  if (!Object.hasOwn(KEYS, key) || belongsToField(event) || event.ctrlKey || event.metaKey || event.altKey) return;
  if (isArrow && document.fullscreenElement) return; // The next key would decide on a clip that is not shown.
  event.preventDefault();
  if (event.repeat && !isArrow) return;
  if (!grid.contains(event.target)) select(current);
  if (current || key === "/") KEYS[key](current);
});
addEventListener("keyup", () => (isArrowInField = false));
grid.addEventListener("focusin", ({ target }) => mark(target.closest("article")));
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
grid.onclick = ({ target }) => {
  if (target.matches("button")) toggle(target.closest("article"), target.value);
  else if (target.closest(".stage")) toggleFullScreen(target.closest("article"));
};
view.oninput = ({ target }) => {
  if (target !== view.size) list();
  turnTo(target === view.size ? page : 1);
  if (target !== view.search) leaveField();
};
view.onsubmit = (event) => {
  event.preventDefault();
  select(current);
};
$("#refresh").onclick = () => whileBusy($("#refresh"), load);
$("#previous").onclick = () => turnBy(-1);
$("#next").onclick = () => turnBy(1);
$("#rest").onclick = () => whileBusy($("#rest"), acceptTheRest);
$("#page").onchange = ({ target }) => {
  turnTo(target.value);
  scrollTo(0, 0);
  leaveField();
};

const saved = new URLSearchParams(location.hash.slice(1));
for (const field of view.querySelectorAll("[name]")) {
  const isKnown = !field.options || [...field.options].some((option) => option.value === saved.get(field.name));
  if (saved.has(field.name) && isKnown) field.value = saved.get(field.name);
}
load();
