// File names, labels and messages are other people's text, and only ever go into textContent.

const UPLOADS_AT_ONCE = 4;
const RETRY_MILLISECONDS = 2000;

const element = (id) => document.getElementById(id);
const fromTemplate = (id) => element(id).content.firstElementChild.cloneNode(true);

const photos = [];
const waiting = [];
let uploading = 0;
let retryTimer;

async function call(path, options = {}) {
  const key = element("key").value.trim();
  // A header holds bytes, and the server compares UTF-8.
  const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch {
    // A dropped folder fails in the same way.
    const message = `The server cannot be reached${options.body ? ", or this file cannot be read" : ""}.`;
    return { error: { code: "unreachable", message } };
  }
  if (response.status === 401) {
    return { error: { code: "unauthorized", message: key ? "That API key is wrong." : "Enter this server's API key." } };
  }
  return response.json().catch(() => ({ error: { message: `The server answered with status ${response.status}.` } }));
}

function retrySoon() {
  retryTimer ??= setTimeout(() => {
    retryTimer = undefined;
    loadModels();
  }, RETRY_MILLISECONDS);
}

async function loadModels() {
  const { models, error } = await call("models");
  element("status").textContent = error?.message ?? "";
  if (["unavailable", "unreachable"].includes(error?.code)) retrySoon();
  if (error) return;
  const chosen = element("model").value;
  element("model").replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === chosen)));
  photos.filter((photo) => photo.worthRetrying).forEach(enqueue);
}

function add(files) {
  const added = [...files].map((file) => {
    const card = fromTemplate("card");
    card.querySelector("h2").textContent = file.name;
    const image = card.querySelector("img");
    image.onload = () => URL.revokeObjectURL(image.src);
    image.onerror = () => image.replaceWith("No preview");
    image.src = URL.createObjectURL(file);
    return { file, card, turn: 0 };
  });
  element("cards").prepend(...added.map((photo) => photo.card));
  photos.push(...added);
  added.forEach(enqueue);
}

function enqueue(photo) {
  photo.turn += 1;
  photo.worthRetrying = false;
  show(photo.card, [], "Classifying…");
  if (!waiting.includes(photo)) waiting.push(photo);
  if (uploading < UPLOADS_AT_ONCE) upload();
}

async function upload() {
  uploading += 1;
  while (waiting.length) await classify(waiting.shift());
  uploading -= 1;
}

async function classify(photo) {
  const { turn } = photo;
  const model = element("model").value;
  const body = new FormData();
  body.append("file", photo.file);
  const started = performance.now();
  const { results, error } = await call(`predict?${new URLSearchParams(model ? { model } : {})}`, { method: "POST", body });
  // The model was changed meanwhile, and a newer answer is on its way.
  if (turn !== photo.turn) return;
  if (error) {
    const passing = ["overloaded", "unavailable"].includes(error.code);
    photo.worthRetrying = passing || ["unauthorized", "unreachable"].includes(error.code);
    // The card's heading names the file already.
    show(photo.card, [], error.message.replace(`${photo.file.name}: `, ""), true);
    if (passing) retrySoon();
  } else {
    const [result] = results;
    show(photo.card, result.predictions, `${result.model} on ${result.provider}, ${Math.round(performance.now() - started)} ms`);
  }
}

function show(card, predictions, note, failed = false) {
  const rows = predictions.map(({ label, score }) => {
    const row = fromTemplate("prediction");
    const isShare = predictions.every((other) => other.score >= 0 && other.score <= 1);
    row.querySelector(".label").textContent = label;
    row.querySelector(".score").textContent = isShare ? `${(score * 100).toFixed(1)}%` : score.toPrecision(4);
    const share = isShare ? score : Math.max(0, score) / Math.abs(predictions[0].score || 1);
    row.querySelector(".bar").style.setProperty("--share", `${share * 100}%`);
    return row;
  });
  card.querySelector("ol").replaceChildren(...rows);
  card.querySelector("p").textContent = note;
  card.classList.toggle("failed", failed);
}

element("pick").addEventListener("click", () => element("files").click());
element("files").addEventListener("change", ({ target }) => {
  add(target.files);
  target.value = "";
});
element("model").addEventListener("change", () => photos.forEach(enqueue));
element("key").addEventListener("change", loadModels);
element("settings").addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("paste", (event) => add(event.clipboardData.files));
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  add(event.dataTransfer.files);
});

loadModels();
