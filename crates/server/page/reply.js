// One reply, as data that can be stored: writing it, and checking it against a rerun.
//
// A reply has a part for each request, so several if it was continued. A part that ran to its end has a `run`.

import { Failure, generate, servedModel } from "./api.js";
import { whole } from "./dom.js";

/** `spans` are stretches of its tokens, each with whether drafts proposed them. */
export const emptyReply = () => ({ content: "", reasoning: "", spans: [], parts: [], ending: { kind: "stopped" } });

export const hasText = (reply) => reply.content !== "" || reply.reasoning !== "";
export const finishedParts = (reply) => reply.parts.filter((part) => part.run);

function endingOf({ finish, promptTokens, tokens }, context) {
  if (finish === "abort") return { kind: "stopped", message: "The server ended this reply early." };
  if (finish !== "length") return { kind: "complete" };
  return promptTokens + tokens >= context
    ? { kind: "full", message: `This reply was cut off: the chat has filled the context of ${whole(context)} tokens.` }
    : { kind: "limit", message: `This reply was cut off at the limit of ${whole(tokens)} tokens.` };
}

const sentence = (failure) => (failure instanceof Failure ? failure.message : "The server's answer could not be read.");

/** Adds a part to `reply`, with the request that `requestFor` makes for the served model. It never throws. */
export async function write(reply, requestFor, onGrowth, signal) {
  const decoder = new TextDecoder();
  const add = ({ delta, logprobs, drafted }) => {
    reply.content += delta.content ?? "";
    reply.reasoning += delta.reasoning_content ?? "";
    logprobs?.content.forEach(({ bytes }, index) => {
      if (reply.spans.at(-1)?.isDrafted !== drafted[index]) reply.spans.push({ text: "", isDrafted: drafted[index] });
      reply.spans.at(-1).text += decoder.decode(new Uint8Array(bytes), { stream: true });
    });
    onGrowth();
  };
  // This is what a reload finds, if it comes first.
  Object.assign(reply, { ending: { kind: "stopped" }, verdict: undefined });
  try {
    const model = await servedModel(signal);
    const part = { request: requestFor(model) };
    reply.parts.push(part);
    part.run = await generate(part.request, add, signal);
    reply.ending = endingOf(part.run, model.max_model_len);
  } catch (failure) {
    if (signal.aborted) return;
    reply.ending =
      failure.code === "context_length_exceeded"
        ? { kind: "full", message: "This chat is too long for the model's context." }
        : { kind: "failed", message: sentence(failure) };
  }
}

function changedModel(before, now) {
  if (before === now) return undefined;
  return { kind: "changed", message: `The model has changed, so the runs cannot be compared. It was ${before}.` };
}

function difference(run, rerun) {
  const [first, second] = [run, rerun].map(({ receipt }) => JSON.parse(receipt));
  if (first.prompt_token_ids.join() !== second.prompt_token_ids.join()) {
    return { kind: "changed", message: "The prompt has changed, as it does when the model's template gives the date." };
  }
  const isSame = run.hash === rerun.hash && first.logprobs_sha256 === second.logprobs_sha256;
  return isSame ? undefined : { kind: "different", message: "✗ The two runs differ" };
}

/** Sends each finished part again with no drafts and no cache, and gives the verdict. It never throws. */
export async function check(reply, onTokens, signal) {
  let tokens = 0;
  const count = ({ drafted }) => onTokens((tokens += drafted.length));
  try {
    for (const part of finishedParts(reply)) {
      const { request, run } = part;
      const changed = changedModel(run.fingerprint, (await servedModel(signal)).system_fingerprint);
      if (changed) return changed;
      part.rerun = await generate({ ...request, seed: run.seed, draft: false, cache: false }, count, signal);
      const fault = changedModel(run.fingerprint, part.rerun.fingerprint) ?? difference(run, part.rerun);
      if (fault) return fault;
    }
    return { kind: "same", message: `✓ Identical: all ${whole(tokens)} tokens and their logprobs` };
  } catch (failure) {
    return signal.aborted ? undefined : { kind: "failed", message: sentence(failure) };
  }
}
