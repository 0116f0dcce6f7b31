// Requests to the server, and its API key. Every failure becomes a plain sentence.

import { byId } from "./dom.js";
import { keep, recall } from "./store.js";

/** A server that takes longer over a question about itself is not responding. */
const PATIENCE_MS = 3000;

/** `code` is the API's, or "unreachable" if the answer was not the server's own. */
export class Failure extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

const keyForm = byId("access");
let key = recall("key") ?? "";

/** Whether the server has refused the present key, so that asking again would only fill its log. */
export const needsKey = () => !keyForm.hidden;

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  keep("key", key, { isSecret: true });
  keyForm.reset();
  keyForm.hidden = true;
});

function askForKey() {
  byId("why").textContent = key ? "The server refused that API key." : "This server needs an API key.";
  keyForm.hidden = false;
}

const fromApi = ({ message, code }) => new Failure(`The server says: ${message}`, code);

async function call(path, options) {
  const sentKey = key;
  const headers = { "Content-Type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Failure("The server is not responding. Check that it is running.", "unreachable");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (response.status === 401) {
    if (sentKey === key) askForKey();
    throw new Failure("The server needs an API key. Enter it above.", "invalid_api_key");
  }
  if (body?.error?.message) throw fromApi(body.error);
  throw new Failure(`The server is not responding: a proxy answered with status ${response.status}.`, "unreachable");
}

export const get = (path, signal = AbortSignal.timeout(PATIENCE_MS)) => call(path, { signal });

export const servedModel = async (signal) => (await (await get("v1/models", signal)).json()).data[0];

/** Seeds have 64 bits, and a JavaScript number holds 53. */
const exactly = (digits) => (Number.isSafeInteger(Number(digits)) ? Number(digits) : JSON.rawJSON(digits));
const keepLargeIntegers = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;

/** The data of each event. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  for (let rest = "", read; !(read = await next()).done; ) {
    rest += read.value;
    // A receipt holds the request's images, so its event may come in hundreds of reads.
    if (!read.value.includes("\n")) continue;
    const whole = rest.split("\n\n");
    rest = whole.pop();
    for (const event of whole) if (event.startsWith("data: ")) yield event.slice("data: ".length);
  }
}

/** What is kept of a reply's last event. */
function runOf({ choices, verbatim, usage, speculative, system_fingerprint }) {
  return {
    finish: choices[0].finish_reason,
    fingerprint: system_fingerprint,
    seed: JSON.stringify(verbatim.seed),
    receipt: JSON.stringify(verbatim.receipt),
    hash: verbatim.token_sha256,
    speed: verbatim.tokens_per_second,
    wait: verbatim.time_to_first_token,
    tokens: usage.completion_tokens,
    drafted: speculative.accepted,
    promptTokens: usage.prompt_tokens,
    cached: usage.prompt_tokens_details.cached_tokens,
  };
}

/** Streams a chat completion to `onChoice`, and gives its run. The request's `seed` is digits, or absent. */
export async function generate({ seed, ...request }, onChoice, signal) {
  const wanted = { stream: true, logprobs: true, return_drafted: true, receipt: true };
  const body = JSON.stringify({ ...request, ...wanted, seed: seed && exactly(seed) });
  for await (const data of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    signal.throwIfAborted();
    const chunk = JSON.parse(data);
    if (chunk.error) throw fromApi(chunk.error);
    onChoice(chunk.choices[0]);
    if (chunk.verbatim) return runOf(JSON.parse(data, keepLargeIntegers));
  }
  throw new Failure("The connection closed before the reply ended.", "unreachable");
}
