// The server's job list is the only state, so a reload or a second tab loses nothing.
const PAGE = 24; // Jobs in one reply.
const BUSY_POLL_MS = 250, IDLE_POLL_MS = 3000, POLL_TIMEOUT_MS = 10_000, RETRY_MS = 500;
const PLAIN_FIELDS = ["prompt", "size", "seed", "num_inference_steps", "pass_budget"];
const STEP_KINDS = { a16: "high precision", native: "low precision", skipped: "predicted" };

const $ = (selector, root = document) => root.querySelector(selector);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const form = $("#form"), fields = form.elements, tiles = new Map();
let model, shown = [], wanted = PAGE, lastRefresh = 0, timer;
let key = sessionStorage.getItem("key");

// The server

async function call(path, options) {
  const headers = { "X-Requested-With": "fetch" }; // Or a 401 would open the browser's own password dialog.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(new URL(path, location.origin + location.pathname), { ...options, headers }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) askForKey();
  const error = (await response.json().catch(() => ({}))).error; // A proxy's reply is not JSON.
  const message = error?.message ?? `The server answered with error ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, param: error?.param });
}

async function callJson(path, options) {
  const text = await (await call(path, options)).text();
  return JSON.parse(text.replace(/"seed":(\d+)/g, '"seed":"$1"')); // A seed has 64 bits, and a number here 53.
}

function askForKey() {
  $("#login .problem").textContent = key ? "That key is wrong. Check it and try again." : "";
  $("main").hidden = true;
  $("#login").hidden = false;
  $("#login input").select();
}

// The API's names become the form's. Quoted text is the user's, and a plain word is a name only at the start.
function inPlainWords(message) {
  const names = { width: "The width", height: "The height", prompt: "The prompt" };
  for (const field of form.querySelectorAll("[data-name]")) names[field.name] = field.dataset.name;
  return message
    .replace(/^request: |^cosmos3_mixed_precision\.|(?<=^input_reference):/g, "")
    .replace(/(?<=^input_reference is not a readable )video.*/, "picture. Save it as PNG or JPEG.") // The server's last guess.
    .replace(/(?<!\w)'.*?'|".*?"|^\w+|\w+_\w+/g, (word) => (Object.hasOwn(names, word) ? names[word] : word));
}

// The job list

const isRunning = (job) => job.status === "queued" || job.status === "in_progress";

async function listJobs() {
  const jobs = [];
  let hasMore = true;
  while (hasMore && jobs.length < wanted) {
    const query = `limit=${Math.min(wanted - jobs.length, PAGE)}${jobs.length ? `&after=${jobs.at(-1).id}` : ""}`;
    const reply = await callJson(`v1/videos?${query}`, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
    jobs.push(...reply.data);
    hasMore = reply.has_more;
  }
  return { jobs, hasMore };
}

async function refresh() {
  const turn = ++lastRefresh;
  clearTimeout(timer);
  try {
    if (!model) showModel((await callJson("v1/models")).data[0]);
    const { jobs, hasMore } = await listJobs();
    if (turn !== lastRefresh) return; // It may lack a job that was made meanwhile.
    showJobs(jobs);
    $("#older").hidden = !hasMore;
    $("#connection").textContent = "";
  } catch (error) {
    if (turn !== lastRefresh || error.status === 401) return;
    $("#connection").textContent = "No contact with the server. Your jobs are kept there. Trying again…";
  }
  timer = setTimeout(refresh, shown.some(isRunning) ? BUSY_POLL_MS : IDLE_POLL_MS);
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

class Tile {
  element = $("#job").content.firstElementChild.cloneNode(true);
  $ = (selector) => $(selector, this.element);

  constructor(job) {
    tiles.set(job.id, this);
    const reasoner = job.cosmos3_mixed_precision?.reasoner.replace("a16", "A16");
    const budget = job.pass_budget < 1 && `pass budget ${job.pass_budget}`;
    const facts = [job.size, `seed ${job.seed}`, reasoner && `reasoner ${reasoner}`, budget];
    this.$("h2").textContent = job.prompt;
    this.$(".facts").textContent = facts.filter(Boolean).join(" · ");
    this.$(".stage").style.aspectRatio = job.size.replace("x", "/");
    this.$(".reuse").onclick = () => reuse(this.job);
    this.$(".delete").onclick = () => this.delete();
    this.observer = new IntersectionObserver((entries) => {
      this.isInView = entries.at(-1).isIntersecting;
      this.load();
    });
    this.observer.observe(this.element);
  }

  update(job) {
    const before = this.job;
    this.job = job;
    if (job.status === before?.status && job.progress === before.progress) return;
    this.load();
    const states = { queued: "Waiting", in_progress: `Generating, ${job.progress}%`, completed: "Loading" };
    this.$("[role=status]").textContent = states[job.status] ?? "Failed";
    Object.assign(this.$("progress"), { value: job.progress, hidden: !isRunning(job) });
    this.$(".delete").textContent = isRunning(job) ? "Cancel" : "Delete";
    this.$(".warnings").textContent = (job.warnings ?? []).map(inPlainWords).join("\n");
    this.$(".problem").textContent = inPlainWords(job.error?.message ?? "");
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

  // A <video> cannot send the key, so the clip is fetched.
  async load() {
    if (!this.isInView || this.job.status !== "completed" || this.isLoaded) return;
    this.isLoaded = true;
    try {
      const url = URL.createObjectURL(await (await call(`v1/videos/${this.job.id}/content`)).blob());
      const name = `${this.job.prompt.match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 60) ?? "clip"}-${this.job.seed}.mp4`;
      Object.assign(this.$("video"), { src: url, muted: true, hidden: false });
      Object.assign(this.$("a"), { href: url, download: name, hidden: false });
      this.$(".pending").hidden = true;
    } catch {
      this.$("[role=status]").textContent = "The clip did not load. Trying again…";
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      this.isLoaded = false;
      if (this.element.isConnected) this.load();
    }
  }

  async delete() {
    if (this.job.status === "completed" && !confirm("Delete this clip from the server?")) return;
    try {
      await call(`v1/videos/${this.job.id}`, { method: "DELETE" });
    } catch (error) {
      if (error.status !== 404) this.$(".problem").textContent = error.message;
    }
    refresh();
  }

  reveal() {
    for (const tile of tiles.values()) tile.isFollowed = tile === this;
    this.element.scrollIntoView({ block: "nearest" });
  }

  remove() {
    tiles.delete(this.job.id);
    URL.revokeObjectURL(this.$("video").src);
    this.observer.disconnect();
    this.element.remove();
  }
}

// The form

function showModel(about) {
  model = about;
  const schedule = model.cosmos3_mixed_precision;
  $("#model").textContent = model.id + (schedule ? "" : " (dense, so it has no precision schedule)");
  $("#words").hidden = !model.built_in || model.playable;
  $("#play").hidden = !model.playable;
  $("#looks").hidden = !model.built_in;
  if (model.built_in) $("#play input").value ||= "A red ball.";
  $("#schedule").hidden = !schedule;
  $("details").open = matchMedia("(min-width: 48rem) and (min-height: 54rem)").matches;
  if (model.built_in && !model.playable) fields.prompt.value ||= "A red ball moves left.";
  for (const name of ["size", "num_inference_steps", "pass_budget"]) fields[name].placeholder = model[name];
  for (const name of ["first_steps", "last_steps"]) fields[name].placeholder = schedule?.[name] ?? "tuned";
  fields.reasoner.value = schedule?.reasoner;
}

function reuse(job) {
  const settings = { ...model.cosmos3_mixed_precision, ...job, ...job.cosmos3_mixed_precision };
  for (const name of [...PLAIN_FIELDS, "first_steps", "last_steps", "reasoner"]) fields[name].value = settings[name] ?? "";
  if (job.size === model.size) fields.size.value = ""; // Giving it would stretch a first frame that was cropped.
  $("details").open = true;
  fields.prompt.focus();
  describeFrame();
}

function refuse(param, message) {
  throw Object.assign(new Error(message), { param });
}

// An empty field stands for the value that it shows, which is the server's.
function readForm() {
  const body = new FormData(), own = model.cosmos3_mixed_precision, [file] = fields.input_reference.files;
  for (const name of PLAIN_FIELDS) if (fields[name].value) body.set(name, fields[name].value);
  if (file?.size === 0) refuse("input_reference", "First frame is an empty file. Choose another, or remove it.");
  if (file) body.set("input_reference", file);
  if (own && (fields.first_steps.value || fields.last_steps.value || fields.reasoner.value !== own.reasoner)) {
    const count = (name) => fields[name].value ? Number(fields[name].value)
      : own[name] ?? refuse(name, "To replace the server's tuned schedule, give both First steps and Last steps.");
    const schedule = { first_steps: count("first_steps"), last_steps: count("last_steps"), reasoner: fields.reasoner.value };
    body.set("cosmos3_mixed_precision", JSON.stringify(schedule));
  }
  return body;
}

function showProblem(error) {
  $(".problem", form).textContent = inPlainWords(error?.message ?? "");
  for (const field of fields) field.ariaInvalid = field.name && field.name === error?.param ? "true" : null;
  if ($("details [aria-invalid]")) $("details").open = true;
  if (error) $("#generate").scrollIntoView({ block: "nearest" });
}

function chooseFrame() {
  const [file] = fields.input_reference.files, image = $("#frame img");
  URL.revokeObjectURL(image.src);
  image.src = file ? URL.createObjectURL(file) : "data:,";
  $("#frame").hidden = !file;
  showProblem(null);
}

// As vLLM-Omni does, the server stretches a still to a size that is given, and crops it to its own.
function describeFrame() {
  const [file] = fields.input_reference.files, image = $("#frame img");
  const size = fields.size.value || model.size, [width, height] = size.split("x").map(Number);
  if (!file || !(width && height)) return;
  const isStretched = fields.size.value && file.type !== "image/gif";
  const own = `${image.naturalWidth}x${image.naturalHeight}`;
  image.hidden = !image.naturalWidth;
  Object.assign(image.style, { aspectRatio: `${width}/${height}`, objectFit: isStretched ? "fill" : "cover" });
  $("#frame p").textContent = file.size === 0 ? "This file is empty."
    : image.hidden ? "This browser cannot show the file. The server may still read it."
    : Math.abs((image.naturalWidth * height) / (image.naturalHeight * width) - 1) < 0.01 ? `${own}, used whole at ${size}.`
    : isStretched ? `${own}, stretched to ${size} as shown. Clear Size to crop it instead.`
    : `${own}, cropped to its middle for ${size}, as shown.`;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  showProblem(null);
  $("#generate").disabled = true;
  try {
    const job = await callJson("v1/videos", { method: "POST", body: readForm() });
    if (!tiles.has(job.id)) showJobs([job, ...shown]);
    wanted = Math.max(wanted, tiles.size); // So that a new job pushes no other out.
    tiles.get(job.id).reveal();
    refresh();
  } catch (error) {
    showProblem(error);
  }
  $("#generate").disabled = false;
};
form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
fields.input_reference.onchange = chooseFrame;
fields.size.oninput = $("#frame img").onload = $("#frame img").onerror = describeFrame;
$("#frame button").onclick = () => {
  fields.input_reference.value = "";
  chooseFrame();
};
$("#older").onclick = () => {
  wanted += PAGE;
  refresh();
};
$("#login").onsubmit = (event) => {
  event.preventDefault();
  $("#login .problem").textContent = "";
  sessionStorage.setItem("key", (key = $("#login input").value));
  refresh();
};
refresh();
