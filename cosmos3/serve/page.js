// The list of jobs. The server's is the only state, so a reload or a second tab loses nothing.
"use strict";

const PAGE = 24; // Jobs in one reply.
const BUSY_POLL_MS = 250, RETRY_POLL_MS = 1000, IDLE_POLL_MS = 3000, POLL_TIMEOUT_MS = 10_000;
const MAX_DOWNLOADS = 3; // Of one clip, before it waits to be asked.
const MAX_PINNED_ENDED = 4;
const STEP_KINDS = { a16: "high precision", native: "low precision", skipped: "predicted" };

const tiles = new Map();
let shown = [], pinned = [], wanted = PAGE, lastRefresh = 0, timer;

const isRunning = (job) => job.status === "queued" || job.status === "in_progress";
const poll = (path) => callJson(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });

async function listNewest() {
  const jobs = [];
  let hasMore = true;
  while (hasMore && jobs.length < wanted) {
    const limit = Math.min(wanted - jobs.length, PAGE), after = jobs.length ? `&after=${jobs.at(-1).id}` : "";
    const reply = await poll(`v1/videos?limit=${limit}${after}`);
    jobs.push(...reply.data);
    hasMore = reply.has_more;
  }
  return { newest: jobs, hasMore };
}

// Jobs that still run behind the newest are pinned to the top. The last few stay there once they have ended.
async function listPinned(newest) {
  const outside = (others) => (job) => !others.some((other) => other.id === job.id);
  const running = (await poll("v1/videos?unfinished=true&order=asc")).data.filter(outside(newest));
  const watched = shown.filter((job) => isRunning(job) || pinned.includes(job));
  const ended = watched.filter(outside([...newest, ...running])).slice(-MAX_PINNED_ENDED);
  const unlessDeleted = (job) => poll(`v1/videos/${job.id}`).catch((error) => (error.status === 404 ? [] : Promise.reject(error)));
  return [...(await Promise.all(ended.map(unlessDeleted))).flat(), ...running];
}

async function refresh() {
  const turn = ++lastRefresh;
  let delay = RETRY_POLL_MS;
  clearTimeout(timer);
  try {
    // After an outage, it may be another server.
    if (!model || $("#connection").textContent) showServer((await poll("v1/models")).data[0]);
    const { newest, hasMore } = await listNewest();
    const older = hasMore ? await listPinned(newest) : [];
    if (turn !== lastRefresh) return; // It may lack a job that was made meanwhile.
    pinned = older;
    showJobs([...pinned, ...newest]);
    $("#older").hidden = !hasMore;
    report($("#connection"), null);
    delay = shown.some(isRunning) ? BUSY_POLL_MS : IDLE_POLL_MS;
  } catch (error) {
    if (turn !== lastRefresh) return;
    if (error.status === 401) return askForKey();
    const problem = error.isOutage ? "No contact with the server. Your jobs are kept there." : error.message;
    report($("#connection"), null, `${problem} Trying again…`);
  }
  timer = setTimeout(refresh, delay);
}

function askForKey() {
  report($("#connection"), null);
  $("#login .problem").textContent = keyBytes().length ? "That key is wrong. Check it and try again." : "";
  $("main").hidden = true;
  $("#login").hidden = false;
  $("#login input").select();
}

function showServer({ created, ...about }) {
  if (JSON.stringify(about) === JSON.stringify(model)) return;
  showModel(about);
  $("#play").hidden = !model.playable;
  $("#looks").hidden = !model.built_in;
  if (model.built_in) $("#play input").value ||= "A red ball.";
  const [unit, seconds] = model.keep_seconds < 3600 ? ["minute", 60] : ["hour", 3600];
  const time = (model.keep_seconds / seconds).toLocaleString("en", { style: "unit", unit, unitDisplay: "long" });
  $("#retention").textContent = `The server deletes each clip ${time} after it is made. Save those that you want to keep.`;
}

function showJobs(jobs) {
  const isOpening = $("main").hidden;
  shown = jobs;
  $("main").hidden = false;
  $("#login").hidden = true;
  $("#empty").hidden = jobs.length > 0;
  for (const [id, tile] of tiles) if (!jobs.some((job) => job.id === id)) tile.remove();
  jobs.forEach((job, index) => {
    const tile = tiles.get(job.id) ?? new Tile(job), place = $("#jobs").children[index] ?? null;
    if (place !== tile.element) $("#jobs").insertBefore(tile.element, place); // Moving a video would stop it.
    tile.update(job);
  });
  if (isOpening) tiles.get(jobs.find(isRunning)?.id)?.reveal();
}

// The id tells apart clips that differ only in their settings.
function fileName({ prompt, seed, id }) {
  const words = prompt.match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 60) ?? "clip";
  return `${words}-${seed}-${id.slice(-6)}.mp4`;
}

class Tile {
  element = copyOf("#job");
  downloads = 0;
  $ = (selector) => $(selector, this.element);

  constructor(job) {
    tiles.set(job.id, this);
    const reasoner = job.cosmos3_mixed_precision?.reasoner.replace("a16", "A16");
    const budget = job.pass_budget < 1 && `pass budget ${job.pass_budget}`;
    const facts = [job.size, `seed ${job.seed}`, reasoner && `reasoner ${reasoner}`, budget];
    this.hasFrame = job.sent_fields?.includes("input_reference");
    this.$("h2").textContent = job.prompt.trim() ? job.prompt : "No prompt";
    this.$(".facts").textContent = facts.filter(Boolean).join(" · ");
    this.$(".source").hidden = !this.hasFrame;
    this.$(".stage").style.aspectRatio = job.size.replace("x", "/");
    this.$("video").onerror = () => (this.$(".problem").textContent = "This browser cannot play the clip. Save it instead.");
    this.$(".source img").onload = () => (this.$(".source img").hidden = false);
    this.$(".source img").onerror = () => (this.$(".source span").textContent = "From a video, or a picture that cannot be shown here");
    this.onPress(".reuse", async () => reuse(this.job, this.hasFrame ? await this.fetchFrame() : null));
    this.onPress(".delete", () => this.delete());
    this.onPress(".retry", () => {
      this.downloads = 0;
      return this.load();
    });
    this.observer = new IntersectionObserver((entries) => {
      this.isInView = entries.at(-1).isIntersecting;
      this.load();
    });
    this.observer.observe(this.element);
  }

  onPress(selector, work) {
    this.$(selector).onclick = () => {
      report(this.$(".problem"), null);
      whileBusy(this.$(selector), work).catch((error) => report(this.$(".problem"), error));
    };
  }

  update(job) {
    const before = this.job;
    this.job = job;
    this.load();
    if (job.status === before?.status && job.progress === before.progress) return;
    const states = { queued: "Waiting", in_progress: `Generating, ${job.progress}%`, completed: "Loading" };
    this.$("[role=status]").textContent = states[job.status] ?? "Failed";
    Object.assign(this.$("progress"), { value: job.progress, hidden: !isRunning(job) });
    this.$(".delete").textContent = isRunning(job) ? "Cancel" : "Delete";
    this.$(".warnings").textContent = (job.warnings ?? []).map(inPlainWords).join("\n");
    this.$(".failure").textContent = inPlainWords(job.error?.message ?? "");
    if (job.precision_trace) this.showTrace(job.precision_trace);
    // The bar makes it taller, which must not push Save off the screen of someone who watches it.
    if (before && !isRunning(job) && this.isInView && this.isFollowed) this.reveal();
  }

  showTrace(trace) {
    const kind = (label) => (label === "cached" ? "skipped" : label.endsWith("A16") ? "a16" : "native");
    const swatch = (label) => make("span", { className: kind(label) });
    this.$(".bar").replaceChildren(...trace.map(swatch));
    this.$("ul").replaceChildren(...[...new Set(trace)].map((label) => {
      const count = trace.filter((other) => other === label).length, item = make("li");
      item.append(swatch(label), `${count} ${label === "cached" ? "skipped" : `at ${label}`}: ${STEP_KINDS[kind(label)]}`);
      return item;
    }));
    this.$("figure").hidden = false;
  }

  // <video> and <img> cannot send the key, so their files are fetched.
  async load() {
    if (!this.isInView) return;
    if (this.hasFrame) this.preview ??= this.fetchFrame().catch(() => {}); // Reuse tries again, and says what is wrong.
    if (this.job.status !== "completed" || this.isLoaded || this.downloads >= MAX_DOWNLOADS) return;
    this.isLoaded = true;
    this.downloads++;
    this.$(".retry").hidden = true;
    try {
      const url = URL.createObjectURL(await call(`v1/videos/${this.job.id}/content`));
      Object.assign(this.$("video"), { src: url, muted: true, hidden: false });
      Object.assign(this.$("a"), { href: url, download: fileName(this.job), hidden: false });
      this.$(".pending").hidden = true;
    } catch (error) {
      this.isLoaded = false;
      if (!error.isOutage) this.downloads = MAX_DOWNLOADS; // The server would say the same again.
      const willRetry = this.downloads < MAX_DOWNLOADS; // After the next poll that is answered.
      const reason = willRetry ? "Trying again…" : error.isOutage ? "" : error.message;
      this.$("[role=status]").textContent = `The clip did not load. ${reason}`;
      this.$(".retry").hidden = willRetry;
      if (willRetry) refresh();
    }
  }

  async fetchFrame() {
    if (this.frame) return this.frame;
    const content = await call(`v1/videos/${this.job.id}/content?variant=input_reference`);
    this.frame = new File([content], "first frame", { type: content.type });
    this.$(".source img").src = URL.createObjectURL(content);
    return this.frame;
  }

  async delete() {
    if (this.job.status === "completed" && !confirm("Delete this clip from the server?")) return;
    try {
      await call(`v1/videos/${this.job.id}`, { method: "DELETE" });
    } catch (error) {
      if (error.status !== 404) throw error;
    }
    await refresh();
  }

  reveal() {
    for (const tile of tiles.values()) tile.isFollowed = tile === this;
    this.element.scrollIntoView({ block: "nearest" });
  }

  remove() {
    tiles.delete(this.job.id);
    for (const media of this.element.querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
    this.observer.disconnect();
    this.element.remove();
  }
}

async function generate() {
  showProblem(null);
  const job = await callJson("v1/videos", { method: "POST", body: readForm() });
  const newest = shown.filter((other) => !pinned.includes(other));
  if (!tiles.has(job.id)) showJobs([...pinned, job, ...newest]);
  wanted = Math.max(wanted, shown.length - pinned.length); // So that a new job pushes no other out.
  $("#lacking").textContent = "";
  tiles.get(job.id).reveal();
  refresh();
}

form.onsubmit = (event) => {
  event.preventDefault();
  whileBusy($("#generate"), generate).catch((error) => (error.status === 401 ? askForKey() : showProblem(error)));
};
$("#older").onclick = () => {
  wanted += PAGE;
  whileBusy($("#older"), refresh);
};
$("#login").onsubmit = (event) => {
  event.preventDefault();
  $("#login .problem").textContent = "";
  sessionStorage.setItem("key", $("#login input").value.trim()); // A key that is pasted often brings a space along.
  whileBusy($("#login button"), refresh);
};
refresh();
