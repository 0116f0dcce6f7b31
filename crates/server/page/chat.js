// The chat, and the rerun that checks a reply. Text only ever goes into text nodes.

const byId = (id) => document.getElementById(id);
const turns = byId("turns");
let history = [];
/** Aborts the reply that is being written, if there is one. */
let writing = null;

const FENCE = "```";
const EXAMPLES = {
  "Edit some code": `Add type hints to this function. Reply with the code only.
${FENCE}python
def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)
${FENCE}`,
  "Write JSON": "List the first four planets as JSON, each with its name and number of moons.",
  "Explain something": "Why is the sky blue? Answer in three sentences.",
};

const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** Gives a function that appends a run of text to `parent`, in a fixed-width font within code fences. */
function writerTo(parent) {
  let [inCode, ticks] = [false, 0];
  return (tag, textContent) => {
    let isCode = inCode;
    for (const character of textContent) {
      ticks = character === "`" ? ticks + 1 : 0;
      if (ticks === FENCE.length) [inCode, isCode] = [!inCode, true];
    }
    parent.append(make(tag, { textContent, className: isCode || ticks > 0 ? "code" : "" }));
  };
}

/** Each chunk of a streamed chat completion. */
async function* chunks(request, signal) {
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...request, stream: true, logprobs: true, return_drafted: true }),
    signal,
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

/** Runs a request to its end, and shows `onToken` each token's bytes and whether a draft had proposed it. */
async function generate(request, onToken, signal) {
  const run = { message: { role: "assistant", content: "", reasoning_content: "" }, logprobs: [] };
  for await (const chunk of chunks(request, signal)) {
    const { delta, logprobs, drafted } = chunk.choices[0];
    run.message.content += delta.content ?? "";
    run.message.reasoning_content += delta.reasoning_content ?? "";
    logprobs?.content.forEach((token, index) => {
      run.logprobs.push(token.logprob);
      onToken(new Uint8Array(token.bytes), drafted[index]);
    });
    run.last = chunk;
  }
  return run;
}

/** Makes a change to the log, and keeps its end in view unless the reader has scrolled away. */
function following(change) {
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}

function addRow(card, name, { verbatim, usage, speculative }) {
  const table = card.querySelector("table");
  const row = table.tBodies[0].insertRow();
  for (const text of [
    name,
    verbatim.token_sha256.slice(0, 20),
    verbatim.tokens_per_second.toFixed(1),
    `${Math.round(verbatim.time_to_first_token * 1000)} ms`,
    `${speculative.accepted} of ${usage.completion_tokens}`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens}`,
  ]) {
    row.insertCell().textContent = text;
  }
  row.cells[1].title = verbatim.token_sha256;
  table.hidden = false;
}

function show(element, text) {
  following(() => Object.assign(element, { textContent: text, hidden: false }));
}

async function rerun(card, request, first) {
  const [button, error, verdict] = [".rerun", ".error", ".verdict"].map((part) => card.querySelector(part));
  button.disabled = error.hidden = true;
  try {
    let tokens = 0;
    const plain = { ...request, seed: first.last.verbatim.seed, draft: false, cache: false };
    const second = await generate(plain, () => (button.textContent = `Rerunning: ${++tokens} tokens`));
    const isSame =
      first.last.verbatim.token_sha256 === second.last.verbatim.token_sha256 &&
      first.logprobs.every((logprob, index) => Object.is(logprob, second.logprobs[index]));
    following(() => addRow(card, "Plain and cold", second.last));
    button.hidden = true;
    verdict.classList.toggle("bad", !isSame);
    show(verdict, isSame ? `✓ Identical: all ${tokens} tokens and their logprobs` : "✗ The two runs differ");
  } catch (failure) {
    show(error, failure.message);
    Object.assign(button, { disabled: false, textContent: "Rerun plain and cold" });
  }
}

async function answer(question, signal) {
  const request = {
    messages: [...history, { role: "user", content: question }],
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("limit").valueAsNumber,
    seed: byId("seed").value === "" ? null : byId("seed").valueAsNumber,
  };
  const card = byId("reply").content.firstElementChild.cloneNode(true);
  const [text, decoder] = [card.querySelector(".text"), new TextDecoder()];
  const asked = make("p", { className: "question" });
  const [writeQuestion, writeToken] = [writerTo(asked), writerTo(text)];
  for (const line of question.split(/^/m)) writeQuestion("span", line);
  turns.append(asked, card);
  turns.scrollTop = turns.scrollHeight;
  const addToken = (bytes, drafted) =>
    following(() => writeToken(drafted ? "mark" : "span", decoder.decode(bytes, { stream: true })));
  try {
    const run = await generate(request, addToken, signal);
    // The end token is not part of the text.
    if (run.last.choices[0].finish_reason === "stop") text.lastChild.remove();
    history = [...request.messages, run.message];
    following(() => {
      addRow(card, "As served", run.last);
      Object.assign(card.querySelector(".rerun"), { hidden: false, onclick: () => rerun(card, request, run) });
    });
  } catch (failure) {
    show(card.querySelector(".error"), signal.aborted ? "Stopped. The model will not see this turn." : failure.message);
  }
}

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (writing) return writing.abort();
  const question = byId("question").value;
  if (!question.trim()) return;
  byId("question").value = "";
  byId("send").textContent = "Stop";
  writing = new AbortController();
  await answer(question, writing.signal);
  writing = null;
  byId("send").textContent = "Send";
});

byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!writing) byId("composer").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  writing?.abort();
  history = [];
  turns.replaceChildren(byId("welcome"));
});

for (const [textContent, question] of Object.entries(EXAMPLES)) {
  const onclick = () => {
    byId("question").value = question;
    byId("composer").requestSubmit();
  };
  byId("welcome").append(make("button", { textContent, onclick }));
}
