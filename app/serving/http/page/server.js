// Calls to the server. Each gives its reply, or an error in words for someone who does not run it.

const LEAST_SECONDS = 60;
const SLOWEST_BYTES_A_SECOND = 50_000;

const MESSAGES = {
  unreachable: "The server cannot be reached. This page keeps trying.",
  unavailable: "The server is not ready yet. This page keeps trying.",
  overloaded: "The server is busy. This page keeps trying.",
  timeout: "The server took too long to answer.",
  cut_off: "The server can be reached, but each upload of this photo is cut off. It may be too large for a proxy on the way.",
  unreadable: "This cannot be read. If it is a folder, open it and choose the photos inside.",
  too_large: "This photo is too large for this server. Try a smaller copy.",
  unsupported_format: "This is not a kind of photo that this server reads. Try a JPEG or PNG.",
  corrupt_image: "This photo is damaged or incomplete. Try another copy.",
  unknown_model: "The server no longer has this model.",
};
const PASSING = ["unreachable", "unavailable", "overloaded"];
// A proxy answers with these in place of a server that is away.
const PROXY_CODES = { 408: "timeout", 413: "too_large", 429: "overloaded", 502: "unreachable", 503: "unreachable", 504: "timeout" };

export const access = { key: "" };

export function failure(code, details = "") {
  const refusal = access.key ? "That API key is wrong." : "Enter this server's API key. If none was set, the server printed one in its log.";
  const message = code === "unauthorized" ? refusal : (MESSAGES[code] ?? "The server could not do this.");
  return { error: { code, message, details, passing: PASSING.includes(code) } };
}

async function call(path, { body, bytes = 0, signal } = {}) {
  const sent = access.key;
  // A header holds bytes, and the server compares UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(access.key));
  // AbortSignal.any would be shorter, but phones that stay on iOS 16 lack it.
  const limit = new AbortController();
  const timer = setTimeout(() => limit.abort(), (LEAST_SECONDS + bytes / SLOWEST_BYTES_A_SECOND) * 1000);
  // The photo may have been cancelled while its file was being opened.
  if (signal?.aborted) limit.abort();
  signal?.addEventListener("abort", () => limit.abort());
  try {
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    // After Back, a browser would answer from its cache.
    const response = await fetch(path, { method: body ? "POST" : "GET", body, headers, cache: "no-store", signal: limit.signal });
    const isOurs = response.headers.get("content-type")?.includes("json");
    const reply = isOurs ? await response.json() : {};
    if (response.ok && isOurs) return reply;
    const error = reply.results?.[0].error ?? reply.error;
    // The key that was refused has been changed since, so the new one is tried.
    if (error?.code === "unauthorized" && sent !== access.key) return call(path, { body, bytes, signal });
    if (error?.code) return failure(error.code, error.code === "unauthorized" ? "" : error.message);
    return failure(PROXY_CODES[response.status], `Status ${response.status}`);
  } catch {
    return failure(limit.signal.aborted ? "timeout" : "unreachable");
  } finally {
    clearTimeout(timer);
  }
}

export const listModels = () => call("models");

export async function predict(file, query, signal) {
  // Sending a folder, or a file that has changed, would fail as if the server were away.
  if (!(await file.slice(0, 1).arrayBuffer().catch(() => null))) return failure("unreadable");
  const body = new FormData();
  body.append("file", file, "photo");
  const reply = await call(`predict?${new URLSearchParams(query)}`, { body, bytes: file.size, signal });
  return reply.results?.[0] ?? reply;
}
