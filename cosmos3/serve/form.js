// The form that asks for a clip. An empty field stands for the value that it shows, which is the server's.
"use strict";

const PLAIN_FIELDS = ["prompt", "size", "seed", "num_inference_steps", "pass_budget"];
const SCHEDULE_FIELDS = ["first_steps", "last_steps", "reasoner"];

const form = $("#form"), fields = form.elements;
let model; // Its entry in /v1/models.

function showModel(about) {
  model = about;
  const schedule = model.cosmos3_mixed_precision;
  const isTinyWorld = model.built_in && !model.playable;
  $("#model").textContent = model.id + (schedule ? "" : " (dense, so it has no precision schedule)");
  $("#words").hidden = !isTinyWorld;
  $("#samples").hidden = !model.built_in;
  $("#schedule").hidden = !schedule;
  $("details").open = matchMedia("(min-width: 48rem) and (min-height: 60rem)").matches;
  if (isTinyWorld) fields.prompt.value ||= SAMPLES[0].prompt;
  for (const name of ["size", "num_inference_steps", "pass_budget"]) fields[name].placeholder = model[name];
  for (const name of ["first_steps", "last_steps"]) fields[name].placeholder = schedule?.[name] ?? "tuned";
  fields.reasoner.value = schedule?.reasoner;
}

function refuse(param, message) {
  throw failure(message, { param });
}

function readForm() {
  const body = new FormData(), [file] = fields.input_reference.files;
  if (!fields.prompt.value.trim()) refuse("prompt", "The prompt is blank. Describe a scene.");
  if (file?.size === 0) refuse("input_reference", "First frame is an empty file. Choose another, or remove it.");
  for (const name of PLAIN_FIELDS) if (fields[name].value) body.set(name, fields[name].value);
  if (file) body.set("input_reference", file);
  const schedule = readSchedule();
  if (schedule) body.set("cosmos3_mixed_precision", JSON.stringify(schedule));
  return body;
}

// Null where the server's own applies.
function readSchedule() {
  const own = model.cosmos3_mixed_precision, reasoner = fields.reasoner.value;
  if (!own || (!fields.first_steps.value && !fields.last_steps.value && reasoner === own.reasoner)) return null;
  const count = (name) => {
    if (fields[name].value) return Number(fields[name].value);
    return own[name] ?? refuse(name, "To replace the server's tuned schedule, give both First steps and Last steps.");
  };
  return { first_steps: count("first_steps"), last_steps: count("last_steps"), reasoner };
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

function showProblem(error) {
  report($(".problem", form), error, inPlainWords(error?.message ?? ""));
  for (const field of fields) field.ariaInvalid = field.name && field.name === error?.param ? "true" : null;
  if ($("details [aria-invalid]")) $("details").open = true;
  $("[aria-invalid]", form)?.scrollIntoView({ block: "nearest" });
  if (error) $("#generate").scrollIntoView({ block: "nearest" });
}

// Reuse

// The fields of a job that the form holds, by the names in its `sent_fields`.
const HELD_FIELDS = [...PLAIN_FIELDS, "width", "height", "input_reference", "cosmos3_mixed_precision", "model"];

// Fills the form so that Generate makes the job's clip again, or says why it cannot. `frame` is a File or null.
function reuse(job, frame) {
  const sent = job.sent_fields ?? [];
  const settings = { ...model.cosmos3_mixed_precision, ...job, ...job.cosmos3_mixed_precision };
  for (const name of [...PLAIN_FIELDS, ...SCHEDULE_FIELDS]) fields[name].value = settings[name] ?? "";
  // Giving the size would stretch a first frame that was cropped.
  if (job.size === model.size && !sent.includes("width")) fields.size.value = "";
  setFrame(frame);
  const lacking = sent.filter((name) => !HELD_FIELDS.includes(name));
  if (job.model !== model.id) lacking.push(`the model ${job.model}`);
  $("#lacking").textContent = lacking.length ? `That clip also used ${lacking.join(", ")}, which this form lacks.` : "";
  $("details").open = true;
  fields.prompt.focus();
}

// The first frame

function setFrame(file) {
  const chosen = new DataTransfer();
  if (file) chosen.items.add(file);
  fields.input_reference.files = chosen.files;
  showFrame();
}

function showFrame() {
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
  const isStretched = fields.size.value && !/^video|gif$/.test(file.type);
  const hasSameShape = Math.abs((image.naturalWidth * height) / (image.naturalHeight * width) - 1) < 0.01;
  const own = `${image.naturalWidth}x${image.naturalHeight}`;
  image.hidden = !image.naturalWidth;
  Object.assign(image.style, { aspectRatio: `${width}/${height}`, objectFit: isStretched ? "fill" : "cover" });
  $("#frame p").textContent = file.size === 0 ? "This file is empty."
    : image.hidden ? "This browser cannot show the file. The server may still read it."
    : hasSameShape ? `${own}, used whole at ${size}.`
    : isStretched ? `${own}, stretched to ${size} as shown. Clear Size to crop it instead.`
    : `${own}, cropped to its middle for ${size}, as shown.`;
}

// Sample pictures of the room that the built-in models were trained on, as training/scenes.py draws it.

const SAMPLES = [
  { name: "Red ball", prompt: "A red ball moves left.", paint: "#e62d2d", outline: "M40 30a10 10 0 0 0 20 0a10 10 0 0 0-20 0" },
  { name: "Blue square", prompt: "A blue square falls.", paint: "#325ff5", outline: "M22.5 4.5h19v19h-19z" },
  { name: "Yellow triangle", prompt: "A yellow triangle moves right.", paint: "#f0e632", outline: "M14 23l11 22h-22z" },
  { name: "Green ball", prompt: "A green ball bounces.", paint: "#32c846", outline: "M22 14a10 10 0 0 0 20 0a10 10 0 0 0-20 0" },
];

function drawSample({ paint, outline }) {
  const canvas = make("canvas", { width: 64, height: 64 }), pen = canvas.getContext("2d");
  const wall = ["#181c2c", "M0 0h64v60h-64z"], floor = ["#484c58", "M0 60h64v4h-64z"];
  for (const [colour, path] of [wall, floor, [paint, outline]]) {
    pen.fillStyle = colour;
    pen.fill(new Path2D(path));
  }
  return canvas;
}

function sampleButton(sample) {
  const canvas = drawSample(sample), button = make("button", { type: "button", title: sample.name, ariaLabel: sample.name });
  button.append(canvas);
  button.onclick = () => {
    const png = Uint8Array.from(atob(canvas.toDataURL().split(",")[1]), (letter) => letter.charCodeAt(0));
    setFrame(new File([png], `${sample.name}.png`, { type: "image/png" }));
    const typed = fields.prompt.value.trim();
    const isUsersOwn = typed && !SAMPLES.some(({ prompt }) => prompt === typed);
    if (!isUsersOwn) fields.prompt.value = sample.prompt;
  };
  return button;
}

$("#samples div").append(...SAMPLES.map(sampleButton));
form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
fields.input_reference.onchange = showFrame;
fields.size.oninput = $("#frame img").onload = $("#frame img").onerror = describeFrame;
$("#frame button").onclick = () => setFrame(null);
