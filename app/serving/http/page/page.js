// The queue of photos, and the controls.

import { createCard, render, showHeat } from "./cards.js";
import { toCsv } from "./csv.js";
import { access, failure, listModels, predict } from "./server.js";

const UPLOADS_AT_ONCE = 4;
const RETRY_MILLISECONDS = 2000;

const element = (id) => document.getElementById(id);

// A photo has a `request` from when it is queued until it is answered, fails for good or is cancelled.
const photos = [];
const waiting = new Set();
const hashes = new Map();
let model = "";
let uploading = 0;
let paused = true;
let retryTimer;
let lastCheck;

function update(photo) {
  render(photo, model);
  const open = photos.filter(({ request }) => request).length;
  const failed = photos.filter(({ request, error }) => error && !request).length;
  const count = `${photos.length - open - failed} of ${photos.length} classified${failed ? `, ${failed} failed` : ""}`;
  element("summary").hidden = false;
  Object.assign(document.querySelector("progress"), { max: photos.length, value: photos.length - open, hidden: !open });
  element("count").textContent = count;
  element("finished").textContent = open ? "" : count;
  element("cancel").hidden = !open;
  element("retry").hidden = !failed;
}

function pause(error) {
  paused = true;
  if (element("status").textContent !== error.message) element("status").textContent = error.message;
  clearTimeout(retryTimer);
  if (error.code !== "unauthorized") retryTimer = setTimeout(checkServer, RETRY_MILLISECONDS);
}

// It may have come back with other models, or have loaded a new version of one.
async function checkServer() {
  const check = (lastCheck = listModels());
  const { models, error } = await check;
  if (check !== lastCheck) return;
  if (error) return pause(error);
  paused = false;
  element("status").textContent = "";
  const names = models.map(({ name }) => name);
  if (names.join("/") !== [...element("model").options].map(({ value }) => value).join("/")) {
    element("model").replaceChildren(...names.map((name) => new Option(name, name)));
  }
  const renewed = models.filter(({ name, content_hash: hash }) => hashes.has(name) && hashes.get(name) !== hash);
  for (const { name, content_hash: hash } of models) hashes.set(name, hash);
  for (const { name } of renewed) photos.forEach(({ results }) => results.delete(name));
  useModel(names.includes(model) ? model : names[0]);
  if (renewed.length) photos.forEach(enqueue);
  startUploads();
}

function useModel(name) {
  element("model").value = name;
  if (name === model) return;
  model = name;
  photos.forEach(enqueue);
}

function add(files) {
  const added = [...files].map((file) => ({ file, card: createCard(file.name), results: new Map() }));
  element("cards").prepend(...added.map(({ card }) => card));
  photos.push(...added);
  for (const photo of added) {
    photo.card.querySelector(".action").addEventListener("click", () => (photo.request ? cancel : enqueue)(photo));
    photo.card.querySelector(".picture").addEventListener("click", () => toggleHeat(photo));
    enqueue(photo);
  }
  if (added.length) checkServer();
}

function settle(photo, error) {
  photo.request?.abort();
  waiting.delete(photo);
  Object.assign(photo, { request: undefined, error });
  update(photo);
}

function cancel(photo) {
  settle(photo, failure("cancelled").error);
}

function enqueue(photo) {
  if (photo.results.has(model)) return settle(photo);
  photo.request?.abort();
  Object.assign(photo, { request: new AbortController(), error: undefined });
  waiting.add(photo);
  update(photo);
  startUploads();
}

function startUploads() {
  for (const photo of waiting) {
    if (paused || uploading === UPLOADS_AT_ONCE) return;
    waiting.delete(photo);
    upload(photo);
  }
}

async function upload(photo) {
  const { request } = photo;
  uploading += 1;
  const result = await predict(photo.file, { model, preview: true }, request.signal);
  uploading -= 1;
  // Otherwise it was cancelled, or is on its way to another model.
  if (request === photo.request) receive(photo, result);
  startUploads();
}

function receive(photo, result) {
  const { error } = result;
  if (error?.passing || ["unauthorized", "unknown_model"].includes(error?.code)) {
    waiting.add(photo);
    return pause(error);
  }
  if (!error) photo.results.set(result.model, result);
  settle(photo, error);
}

async function toggleHeat(photo) {
  const { card, file } = photo;
  if (!card.querySelector("canvas").hidden) return showHeat(card, null);
  showHeat(card, null, "Working it out…");
  await checkServer();
  const result = photo.results.get(model);
  if (!result) return;
  const { heat_map: heatMap, error } = result.heat_map ? result : await predict(file, { model, heat_map: true });
  result.heat_map = heatMap;
  if (result === photo.results.get(model)) showHeat(card, heatMap?.grid, error && "That failed. Try again");
}

function download() {
  const href = URL.createObjectURL(toCsv(photos, model));
  Object.assign(document.createElement("a"), { href, download: "results.csv" }).click();
  URL.revokeObjectURL(href);
}

element("pick").addEventListener("click", () => element("files").click());
element("files").addEventListener("change", ({ target }) => {
  add(target.files);
  target.value = "";
});
element("model").addEventListener("change", ({ target }) => useModel(target.value));
element("settings").addEventListener("submit", (event) => {
  event.preventDefault();
  access.key = element("key").value.trim();
  checkServer();
});
element("cancel").addEventListener("click", () => photos.filter(({ request }) => request).forEach(cancel));
element("retry").addEventListener("click", () => photos.filter(({ error }) => error).forEach(enqueue));
element("download").addEventListener("click", download);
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
window.addEventListener("focus", checkServer);
// After Back, a browser may have restored or cleared the controls by itself.
window.addEventListener("pageshow", () => {
  element("key").value = access.key;
  checkServer();
});
