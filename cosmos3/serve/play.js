// Steering a causal model over the live socket. It plays in lock-step: a row of actions goes out for each frame that
// is shown, so a slow server slows the game, no delay builds up, and a page that is left alone costs nothing.
const FRAME_MS = 1000 / 24, PUSH = 0.5, CHUNKS_AHEAD = 3;
const LATE_SECONDS = 3; // The page says so when frames take longer.
const IDLE_ENDING = /^No action came for (\d+) s/;
const KEYS = {
  ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1],
  KeyA: [-1, 0], KeyD: [1, 0], KeyW: [0, -1], KeyS: [0, 1],
};

const panel = document.querySelector("#play"), $ = (selector) => panel.querySelector(selector);
const canvas = $("canvas"), pad = $(".pad"), held = new Map();
let game, tap;

// msgpack, as far as this socket needs it

function pack(value) {
  const head = (code, length) => [code, length >>> 24, (length >>> 16) & 255, (length >>> 8) & 255, length & 255];
  if (typeof value === "boolean") return [value ? 0xc3 : 0xc2];
  if (Array.isArray(value)) return [...head(0xdd, value.length), ...value.flatMap(pack)];
  if (typeof value === "object") return [...head(0xdf, Object.keys(value).length), ...Object.entries(value).flat().flatMap(pack)];
  if (typeof value === "string") {
    const bytes = new TextEncoder().encode(value);
    return [...head(0xdb, bytes.length), ...bytes];
  }
  if (Number.isInteger(value) && value >= 0) return head(0xce, value);
  return [0xcb, ...new Uint8Array(Float64Array.of(value).buffer).reverse()];
}

function unpack(buffer) {
  let at = 0;
  const bytes = (count) => new Uint8Array(buffer, (at += count) - count, count);
  const whole = (size) => bytes(size).reduce((sum, byte) => sum * 256 + byte, 0);
  const text = (count) => new TextDecoder().decode(bytes(count));
  const list = (count) => Array.from({ length: count }, next);
  const map = (count) => Object.fromEntries(Array.from({ length: count }, () => [next(), next()]));
  function next() {
    const code = whole(1), sized = (first, last) => code >= first && code <= last && 2 ** (code - first);
    if (code < 0xc0) return code < 0x80 ? code : code < 0x90 ? map(code & 15) : code < 0xa0 ? list(code & 15) : text(code & 31);
    if (code < 0xc4) return code === 0xc0 ? null : code === 0xc3;
    if (sized(0xc4, 0xc6)) return bytes(whole(sized(0xc4, 0xc6)));
    if (sized(0xcc, 0xcf)) return whole(sized(0xcc, 0xcf));
    if (sized(0xd9, 0xdb)) return text(whole(sized(0xd9, 0xdb)));
    if (sized(0xdc, 0xdd)) return list(whole(2 * sized(0xdc, 0xdd)));
    if (sized(0xde, 0xdf)) return map(whole(2 * sized(0xde, 0xdf)));
    throw new Error(`Unexpected msgpack type ${code}.`);
  }
  return next();
}

// The session

class Game {
  frames = [];
  sent = 0; // Rows. Each leads to one frame.
  shown = -1; // The first frame has no row.
  restsAt = 0;
  quietSince = performance.now(); // Since when frames have been owed, and none has come.

  constructor(prompt) {
    const url = new URL("v1/realtime_video/generate", location.origin.replace("http", "ws") + location.pathname);
    // A WebSocket can send no header.
    const hex = Array.from(keyBytes(), (byte) => byte.toString(16).padStart(2, "0")).join("");
    this.socket = Object.assign(new WebSocket(url, ["cosmos3", ...(hex ? [`key.${hex}`] : [])]), {
      binaryType: "arraybuffer",
      onopen: () => this.send({ type: "init", prompt, lock_step: true, seed: Math.floor(Math.random() * 2 ** 31) }),
      onmessage: ({ data }) => this.receive(data),
      onclose: () => this.lose(),
    });
    this.clock = setInterval(() => this.tick(), FRAME_MS);
    show("Starting…");
  }

  send(message) {
    this.socket.send(Uint8Array.from(pack(message)));
  }

  receive(data) {
    const message = this.header ? { ...this.header, type: "frame_batch", payload: new Uint8Array(data) } : unpack(data);
    this.header = message.type === "frame_batch_header" && message;
    this.quietSince = performance.now();
    if (message.type === "error") this.end(message.content);
    if (message.type !== "frame_batch") return;
    this.chunk ??= message.chunk_shape[0];
    for (let start = 0; start < message.total_size; start += message.bytes_per_frame) {
      const frame = new ImageData(message.width, message.height);
      for (let i = 0; i < frame.data.length; i++) frame.data[i] = i % 4 === 3 ? 255 : message.payload[start + i - (i >> 2)];
      this.frames.push(frame);
    }
  }

  tick() {
    if (this.frames.length) this.draw(this.frames.shift());
    this.watch();
    if (game !== this || this.shown < 0 || this.sent - this.shown >= CHUNKS_AHEAD * this.chunk) return;
    const row = direction().some(Boolean) ? direction() : tap ?? [0, 0];
    tap = null;
    if (row.some(Boolean)) this.restsAt = Math.ceil((this.sent + 2) / this.chunk) * this.chunk; // It ends at rest.
    if (this.sent >= this.restsAt) return;
    this.send({ type: "event", kind: "action", payload: row.map((value) => value * PUSH) });
    this.sent++;
  }

  // A socket whose other end has died may never close. A slow model looks the same, unless the page's polls fail too.
  watch() {
    const isOwed = this.shown < 0 || this.sent - this.shown - this.frames.length >= this.chunk;
    if (!isOwed) this.quietSince = performance.now();
    const seconds = Math.floor((performance.now() - this.quietSince) / 1000), isLate = seconds >= LATE_SECONDS;
    const news = isLate ? `Waiting for the server, which has sent nothing for ${seconds} s.` : "";
    if ($(".news").textContent !== news) $(".news").textContent = news;
    if (isLate && document.querySelector("#connection").textContent) this.lose();
  }

  draw(frame) {
    if (canvas.width !== frame.width || canvas.height !== frame.height) Object.assign(canvas, { width: frame.width, height: frame.height });
    canvas.getContext("2d").putImageData(frame, 0, 0);
    $("output").textContent = `Frame ${++this.shown}`;
  }

  lose() {
    this.stop({ problem: "The connection to the server was lost. Press Play to start again." });
  }

  end(reason) {
    const seconds = reason.match(IDLE_ENDING)?.[1];
    if (seconds) this.stop({ news: `The session ended after ${seconds} s without a move. Press Play to start again.` });
    else this.stop({ problem: reason });
  }

  stop(messages) {
    clearInterval(this.clock);
    this.socket.onclose = this.socket.onmessage = null;
    this.socket.close();
    game = null;
    show("Stopped", messages);
  }
}

function show(state, { news = "", problem = "" } = {}) {
  const isPlaying = state !== "Stopped";
  $(".news").textContent = news;
  $("output").textContent = state;
  $(".problem").textContent = problem;
  $("button").textContent = isPlaying ? "Stop" : "Play";
  $("input").disabled = isPlaying;
  panel.classList.toggle("playing", isPlaying);
  release();
}

// Keys and touch

function direction() {
  return [0, 1].map((axis) => Math.sign([...held.values()].reduce((sum, push) => sum + push[axis], 0)));
}

function hold(source, push) {
  if (push) held.set(source, push);
  else held.delete(source);
  const [x, y] = direction();
  if (push) tap = [x, y]; // It may be let go before the next tick.
  [y < 0, x < 0, x > 0, y > 0].forEach((isOn, index) => pad.children[index].classList.toggle("on", isOn));
}

function release() {
  held.clear();
  hold(null, (tap = null));
}

function point(event) {
  const box = pad.getBoundingClientRect(), third = (share) => Math.sign(Math.floor(3 * share) - 1);
  hold(event.pointerId, [third((event.clientX - box.left) / box.width), third((event.clientY - box.top) / box.height)]);
}

addEventListener("keydown", (event) => {
  const isForOthers = event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, textarea, select, video");
  if (!game || isForOthers || !KEYS[event.code]) return;
  event.preventDefault();
  if (!held.has(event.code)) hold(event.code, KEYS[event.code]);
});
addEventListener("keyup", (event) => hold(event.code));
addEventListener("blur", release);
pad.onpointerdown = (event) => {
  if (!game) return;
  pad.setPointerCapture(event.pointerId);
  point(event);
};
pad.onpointermove = (event) => held.has(event.pointerId) && point(event);
pad.onpointerup = pad.onpointercancel = (event) => hold(event.pointerId);
pad.oncontextmenu = (event) => event.preventDefault(); // A long press opens it.
panel.onsubmit = (event) => {
  event.preventDefault();
  const prompt = $("input").value.trim();
  if (game) game.stop();
  else if (prompt) game = new Game(prompt);
  else return show("Stopped", { problem: "The scene is blank. Describe one." });
  $("button").focus({ preventScroll: true });
  panel.scrollIntoView({ block: "nearest" });
};
