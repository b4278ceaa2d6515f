// Lays the photos out in blocks, and draws only the blocks that are near the window.

const ROWS_IN_A_BLOCK = 4;
const LEAST_WIDTH = 160;
const main = document.querySelector("main");
const blocks = new Map();
const figures = new Map();
const selection = new Set();
let sections = [];
let listed = [];
let columns = 0;
let current = null;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Shows the first of the addresses that gives a picture, since the page or its photos may have been moved.
function addPicture(parent, addresses, onload = null) {
  const image = add(parent, "img", { alt: "", draggable: false, onload });
  image.onerror = () => (addresses.length ? (image.src = addresses.shift()) : image.remove());
  image.onerror();
}

const thumbnailsOf = ({ thumbnail }) => (thumbnail ? data.folders.map((folder) => folder + encodeURIComponent(thumbnail)) : []);

function describe(parent, photo) {
  const { name, label, shown, doubt, error } = photo;
  const score = shown === null ? "" : isPercent ? `${shown.toFixed(1)}%` : `${shown}`;
  const guess = doubt === "unknown" ? ["Unknown:", score, label] : [score, doubt && label !== null && "perhaps", label];
  const answer = error ?? (guess.filter(Boolean).join(" ") || (doubt ? "No label" : ""));
  const yours = reviewedLabel(photo);
  parent.replaceChildren();
  if (yours !== null) add(parent, "strong", { className: "yours", textContent: `✓ ${yours}`, title: yours });
  if (answer) add(parent, "span", { textContent: answer, title: answer });
  add(add(parent, "small", { title: name }), "bdi", { textContent: name });
}

function paint(figure, photo) {
  describe(figure.querySelector("figcaption"), photo);
  if (photo.error) return;
  figure.classList.toggle("current", photo === current);
  figure.classList.toggle("selected", selection.has(photo));
  figure.querySelector("input").checked = selection.has(photo);
  figure.tabIndex = photo === (current ?? listed[0]) ? 0 : -1;
}

function drawFigure(parent, photo) {
  const figure = add(parent, "figure", { className: photo.error ? "failed" : "" });
  if (!photo.error) {
    addPicture(figure, thumbnailsOf(photo));
    add(figure, "input", { type: "checkbox", tabIndex: -1, ariaLabel: `Select ${photo.name}` });
    add(figure, "button", { type: "button", tabIndex: -1, textContent: "⤢", title: "Enlarge", ariaLabel: `Enlarge ${photo.name}` });
    figure.onclick = (event) => (event.target.matches("button") ? enlarge(photo) : pick(photo, event.shiftKey));
    figure.ondblclick = () => enlarge(photo);
    figure.onfocus = () => current ?? moveTo(photo);
  }
  add(figure, "figcaption");
  figures.set(photo, figure);
  paint(figure, photo);
}

function drawBlock(element) {
  if (element.firstChild) return;
  const { title, whole, members } = blocks.get(element);
  if (element.classList.contains("first")) {
    const header = add(element, "header");
    add(header, "h2", { textContent: `${title} (${number(whole.length)})`, title });
    if (!whole[0].error) add(header, "button", { type: "button", textContent: "Select all", onclick: () => toggleAll(whole) });
  }
  for (const photo of members) drawFigure(element, photo);
}

const watcher = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes.filter(({ target }) => blocks.has(target))) {
      if (isIntersecting) drawBlock(target);
      else if (target.firstChild && target !== current?.block) {
        for (const photo of blocks.get(target).members) figures.delete(photo);
        target.replaceChildren();
      }
    }
  },
  { rootMargin: "800px" },
);

const columnsThatFit = () => Math.max(1, Math.floor(main.clientWidth / LEAST_WIDTH));

function layOut() {
  columns = columnsThatFit();
  main.style.setProperty("--columns", columns);
  watcher.disconnect();
  blocks.clear();
  figures.clear();
  listed = [];
  const all = document.createDocumentFragment();
  for (const [title, whole] of sections) {
    const across = whole[0].error ? 1 : columns;
    for (let start = 0; start < whole.length; start += across * ROWS_IN_A_BLOCK) {
      const members = whole.slice(start, start + across * ROWS_IN_A_BLOCK);
      const block = add(all, "section", { className: `${start ? "" : "first"} ${whole[0].error ? "failures" : ""}` });
      block.style.setProperty("--rows", Math.ceil(members.length / across));
      blocks.set(block, { title, whole, members });
      watcher.observe(block);
      members.forEach((photo, at) => photo.error || Object.assign(photo, { block, column: at % across, place: listed.push(photo) - 1 }));
    }
  }
  main.replaceChildren(all);
}

// Returns the photo in the row above or below, which may be a shorter row or belong to another section.
function rowNeighbour(photo, step) {
  let place = photo.place - photo.column;
  do place += step;
  while (listed[place]?.column > 0);
  if (!listed[place]) return photo;
  while (listed[place].column < photo.column && listed[place + 1]?.column > 0) place += 1;
  return listed[place];
}
