// Keeps a person's labels in the browser, with the steps to undo, and writes them as a CSV file.

const STORE = `onnx-classify gallery 1 ${data.id}`;
const MOST_STEPS = 200;

// A browser may forbid storage, or have no room left in it.
function recall(storage, name) {
  try {
    return JSON.parse(window[storage].getItem(`${STORE} ${name}`));
  } catch {
    return null;
  }
}

function keep(storage, name, value) {
  try {
    window[storage].setItem(`${STORE} ${name}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

// A null among the corrections takes off a label that the page was made with.
let corrections, steps, isSaved;
let isKept = true;

function loadCorrections() {
  const stored = recall("localStorage", "labels");
  corrections = new Map(stored?.labels);
  isSaved = stored?.isSaved ?? true;
  steps = recall("sessionStorage", "steps") ?? [];
}

function keepCorrections() {
  isKept = keep("localStorage", "labels", { labels: [...corrections], isSaved });
  // Steps that no longer fit must not leave older ones behind, which would undo the wrong thing after a reload.
  if (!keep("sessionStorage", "steps", steps)) keep("sessionStorage", "steps", []);
}

const reviewedLabel = ({ key, reviewed }) => (corrections.has(key) ? corrections.get(key) : reviewed);
const reviewedPhotos = () => photos.filter((photo) => reviewedLabel(photo) !== null);
// A label that was taken off is saved as an empty one, since the table may have it already.
const photosToSave = () => photos.filter((photo) => reviewedLabel(photo) !== null || corrections.has(photo.key));

function correct(chosen, labelOf) {
  const changed = chosen.filter((photo) => labelOf(photo) !== reviewedLabel(photo));
  if (!changed.length) return;
  steps = [...steps.slice(1 - MOST_STEPS), changed.map(({ key }) => (corrections.has(key) ? [key, corrections.get(key)] : [key]))];
  for (const photo of changed) corrections.set(photo.key, labelOf(photo));
  isSaved = false;
  keepCorrections();
}

// Returns the key of the first photo that was changed back.
function undoStep() {
  const step = steps.pop();
  for (const [key, ...before] of step) {
    if (before.length) corrections.set(key, before[0]);
    else corrections.delete(key);
  }
  isSaved = false;
  keepCorrections();
  return step[0][0];
}

function saveCorrections() {
  const formula = new RegExp(`^(?:${data.formula})`);
  const cell = (text) => `"${formula.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
  const lines = photosToSave().map((photo) => {
    const cells = [photo.path, reviewedLabel(photo) ?? "", photo.source].map(cell);
    return [...cells, photo.frame, photo.fingerprint].join(",");
  });
  const text = `\ufeffpath,label,source,frame,fingerprint\r\n${[...new Set(lines)].join("\r\n")}\r\n`;
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "corrections.csv" }).click();
  isSaved = true;
  keepCorrections();
}
