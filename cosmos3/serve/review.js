// The whole list is in memory, but only one page of it has tiles, and only tiles in sight load and play.
// The list is filtered when the view changes, not when a clip is decided, so nothing moves under the hand.
const PAGE = 24;
const FILTERS = {
  all: () => true,
  undecided: (clip) => !clip.decision,
  rejected: (clip) => clip.is_rejected,
  accepted: (clip) => clip.decision === "accepted",
  replacements: (clip) => clip.is_replacement,
};

const $ = (selector, root = document) => root.querySelector(selector);
const view = $("#view"), grid = $("#grid");
let clips = [], listed = [], page = 1, downloads = new AbortController(), saving = Promise.resolve(), unsaved = 0;

async function call(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server does not answer. Start `cosmos3 review` again.");
  });
  if (response.ok) return response;
  const message = (await response.json().catch(() => ({}))).error?.message ?? `Error ${response.status}.`;
  throw new Error(response.status === 409 ? `${message} Press Refresh.` : message);
}

// The list

async function load() {
  try {
    await saving;
    const reply = await (await call("clips")).json();
    clips = reply.clips;
    document.title = $("h1").textContent = `Review ${reply.folder}`;
    $("#problem").textContent = "";
    list(page);
  } catch (error) {
    $("#problem").textContent = error.message;
  }
}

const labelsOf = (clip) => Object.entries(clip.labels).map(([key, value]) => `${key}: ${value}`);
const lowestScore = (clip) => Math.min(Number.MAX_VALUE, ...Object.values(clip.scores));

function list(wantedPage) {
  const words = view.search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (clip) => {
    clip.text ??= [clip.name, clip.prompt, ...labelsOf(clip)].join("\n").toLowerCase();
    return words.every((word) => clip.text.includes(word));
  };
  listed = clips.filter(FILTERS[view.show.value]).filter(matches);
  if (view.order.value === "score") listed.sort((a, b) => lowestScore(a) - lowestScore(b));
  turnTo(wantedPage);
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
  history.replaceState(null, "", `#${new URLSearchParams([...new FormData(view), ["page", page]])}`);
  showDecisions();
}

function turnBy(step) {
  if (page + step < 1 || page + step > lastPage()) return false;
  turnTo(page + step);
  scrollTo(0, 0);
  grid.firstElementChild.focus({ preventScroll: true });
  return true;
}

// Tiles

function makeTile(clip) {
  const tile = Object.assign($("#tile").content.firstElementChild.cloneNode(true), { clip, ariaLabel: clip.name });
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
  const fail = (textContent) => stage.append(Object.assign(document.createElement("p"), { textContent }));
  try {
    const file = await (await call(`media?${new URLSearchParams({ name, sha256 })}`, { signal, priority: "low" })).blob();
    if (signal.aborted) return;
    const media = document.createElement(kind === "video" ? "video" : "img");
    media.onerror = () => fail("This browser cannot show the file.");
    stage.append(Object.assign(media, { muted: true, loop: true, playsInline: true, alt: name, src: URL.createObjectURL(file) }));
    playIfInSight(tile);
  } catch (error) {
    fail(error.message);
  }
}

function toggleFullScreen(tile) {
  if (document.fullscreenElement) document.exitFullscreen();
  else tile.requestFullscreen?.();
}

// Decisions

const undecidedHere = () => [...grid.children].map((tile) => tile.clip).filter((clip) => !clip.decision && !clip.is_rejected);

function showDecisions() {
  for (const tile of grid.children) {
    const { decision, is_rejected } = tile.clip;
    tile.className = decision ?? (is_rejected ? "rejected" : "");
    $(".badge", tile).textContent = decision ?? (is_rejected ? "rejected by score" : "");
    for (const button of tile.querySelectorAll("button")) button.ariaPressed = button.value === decision;
  }
  const count = (name) => clips.filter(FILTERS[name]).length.toLocaleString("en");
  $("#counts").textContent = `${count("all")} clips, ${count("rejected")} rejected, ${count("accepted")} accepted`;
  $("#rest").disabled = !undecidedHere().length;
}

// One at a time, in order. A tile changes only once the server has its decision on the disk.
function decide(chosen, verdictNow) {
  unsaved++;
  saving = saving.then(async () => {
    const subjects = chosen();
    try {
      const body = JSON.stringify({ clips: subjects.map((clip) => [clip.name, clip.sha256]), verdict: verdictNow() });
      const reply = await (await call("decisions", { method: "POST", body })).json();
      subjects.forEach((clip, index) => Object.assign(clip, reply.clips[index]));
      showDecisions();
    } catch (error) {
      $("#problem").textContent = `The decision on ${subjects[0]?.name} was not saved. ${error.message}`;
    }
    unsaved--;
  });
}

const toggle = ({ clip }, verdict) => decide(() => [clip], () => (clip.decision === verdict ? null : verdict));

function acceptTheRest() {
  const here = [...grid.children].map((tile) => tile.clip);
  decide(() => here.filter((clip) => !clip.decision && !clip.is_rejected), () => "accepted");
  turnBy(1);
}

// Keys and clicks

function move(tile, step) {
  const tiles = [...grid.children], index = tile ? tiles.indexOf(tile) + step : 0;
  if (tiles[index]) tiles[index].focus();
  else if (step === 1) turnBy(1);
  else if (step === -1 && turnBy(-1)) grid.lastElementChild.focus();
}

const columns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;
const KEYS = {
  arrowleft: (tile) => move(tile, -1),
  arrowright: (tile) => move(tile, 1),
  arrowup: (tile) => move(tile, -columns()),
  arrowdown: (tile) => move(tile, columns()),
  x: (tile) => tile && toggle(tile, "rejected"),
  a: (tile) => tile && toggle(tile, "accepted"),
  f: (tile) => tile && toggleFullScreen(tile),
  n: () => turnBy(1),
  p: () => turnBy(-1),
  "/": () => view.search.select(),
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), isArrow = key.startsWith("arrow");
  if (!Object.hasOwn(KEYS, key) || event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (isArrow && document.fullscreenElement) return; // The next key would decide on a clip that is not shown.
  event.preventDefault();
  if (isArrow || !event.repeat) KEYS[key](event.target.closest("article"));
});
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
grid.onclick = ({ target }) => {
  if (target.matches("button")) toggle(target.closest("article"), target.value);
  else if (target.closest(".stage")) toggleFullScreen(target.closest("article"));
};
view.oninput = ({ target }) => (target === view.size ? turnTo(page) : list(1));
view.onsubmit = (event) => (event.preventDefault(), grid.firstElementChild?.focus());
$("#refresh").onclick = load;
$("#previous").onclick = () => turnBy(-1);
$("#next").onclick = () => turnBy(1);
$("#rest").onclick = acceptTheRest;
$("#page").onchange = ({ target }) => turnTo(target.value);

const saved = new URLSearchParams(location.hash.slice(1));
for (const field of view.querySelectorAll("[name]")) {
  const isKnown = !field.options || [...field.options].some((option) => option.value === saved.get(field.name));
  if (saved.has(field.name) && isKnown) field.value = saved.get(field.name);
}
page = saved.get("page") ?? 1;
load().then(() => grid.firstElementChild?.focus({ preventScroll: true }));
