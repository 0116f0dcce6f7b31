// How one turn looks: its question, its reply, and what can be done with it.

import { button, copyButton, download, fromTemplate, make, whole } from "./dom.js";
import { thumbnail } from "./images.js";
import { markdownIn } from "./markdown.js";
import { finishedParts, hasText } from "./reply.js";

const COLUMNS = {
  "SHA-256 of tokens": (run) => run.hash.slice(0, 16),
  "Tokens/s": (run) => run.speed.toFixed(1),
  "First token": (run) => `${whole(run.wait * 1000)} ms`,
  "From drafts": (run) => `${run.drafted} of ${run.tokens}`,
  "From cache": (run) => `${run.cached} of ${run.promptTokens}`,
};

function runRow(name, run) {
  const cells = Object.entries(COLUMNS).map(([label, read]) => {
    const cell = make("td", {}, read(run));
    cell.dataset.label = label;
    return cell;
  });
  cells[0].title = run.hash;
  return make("tr", {}, make("th", { scope: "row" }, name), ...cells);
}

/** A question is shown as it was typed, with a fixed-width font between code fences. */
function typed(question) {
  return question.split(/(```[^]*?(?:```|$))/).map((text, index) => (index % 2 ? make("code", {}, text) : text));
}

export class Card {
  element = fromTemplate("turn");
  #showAnswer = markdownIn(this.#part("text"));
  #showsTokens = false;

  /** `turn` is the stored record, and `chat` carries out what the buttons ask. */
  constructor(turn, chat) {
    Object.assign(this, { turn, chat });
    this.#fill("images", ...(turn.images ?? []).map(thumbnail));
    this.#part("question").append(...typed(turn.question).filter(Boolean));
    const headings = ["Run", ...Object.keys(COLUMNS)].map((label) => make("th", { scope: "col" }, label));
    this.#part("runs").tHead.append(make("tr", {}, ...headings));
  }

  get reply() {
    return this.turn.replies[this.turn.shown];
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }

  /** A part with nothing in it is hidden. */
  #fill(name, ...children) {
    const part = this.#part(name);
    part.replaceChildren(...children.filter(Boolean));
    part.hidden = !part.hasChildNodes();
    return part;
  }

  /** Only what grows while a reply is written. */
  showText() {
    const { content, reasoning } = this.reply;
    this.#part("reasoning").hidden = !reasoning || this.#showsTokens;
    this.#part("thoughts").textContent = reasoning;
    this.#showAnswer(content);
  }

  showRerun(tokens) {
    this.#fill("verdict", `Rerunning: ${whole(tokens)} tokens`).dataset.kind = "running";
  }

  /** `activity` is what the chat is doing to this turn, if anything: "writing" or "checking". */
  show(activity) {
    const { reply, turn } = this;
    const isWriting = activity === "writing";
    const parts = isWriting ? [] : finishedParts(reply);
    this.#showsTokens &&= !isWriting;
    this.#part("reply").ariaBusy = isWriting;
    this.showText();
    this.#part("text").hidden = this.#showsTokens;
    this.#fill("tokens", this.#showsTokens && this.#tokens());
    this.#fill("skipped", turn.skipped > 0 && `The model was not shown the first ${turn.skipped} of the earlier turns.`);
    this.#fill("notice", ...(isWriting ? [] : this.#notice())).dataset.kind = reply.ending.kind;
    this.#fill("actions", ...(isWriting ? [] : this.#actions(parts)));
    const rows = parts.flatMap(({ run, rerun }, index) => [
      runRow(index === 0 ? "As served" : "Continued", run),
      ...(rerun ? [runRow("Plain and cold", rerun)] : []),
    ]);
    this.#part("runs").tBodies[0].replaceChildren(...rows);
    this.#part("runs").hidden = parts.length === 0;
    this.#fill("verdict", reply.verdict?.message).dataset.kind = reply.verdict?.kind;
    if (activity === "checking") this.showRerun(0);
    this.#fill("receipt", ...(parts.length > 0 ? this.#receipt(parts.map(({ run }) => run)) : []));
  }

  #tokens() {
    const tokens = make("p", { className: "raw" });
    for (const { text, isDrafted } of this.reply.spans) tokens.append(isDrafted ? make("mark", {}, text) : text);
    return make("div", {}, tokens, make("p", { className: "legend" }, make("mark", {}, "Marked"), " tokens came from drafts."));
  }

  /** A button that waits while the chat is busy. */
  #command(label, onclick) {
    return Object.assign(button(label, onclick), { disabled: this.chat.isBusy });
  }

  /** Only the last turn can change, since later ones were answers to it. */
  #onLast(label, onclick) {
    return this.chat.isLast(this) && this.#command(label, onclick);
  }

  #notice() {
    const { chat, reply } = this;
    const { kind, message = "Stopped." } = reply.ending;
    const goOn = () => this.#onLast("Continue", () => chat.continueLast());
    const ways = {
      stopped: () => [hasText(reply) && goOn()],
      limit: () => [goOn()],
      failed: () => [this.#onLast("Retry", () => chat.askAgain()), hasText(reply) && goOn()],
      full: () => [
        chat.canSkipMore && this.#onLast("Ask without the oldest turns", () => chat.skipOldest()),
        this.#onLast("Start a new chat", () => chat.host.startChat()),
      ],
    };
    return kind === "complete" ? [] : [make("span", {}, message), ...ways[kind]()];
  }

  #actions(parts) {
    const { chat, reply, turn } = this;
    const toggle = button(this.#showsTokens ? "Show text" : "Show drafts", () => {
      this.#showsTokens = !this.#showsTokens;
      chat.show();
    });
    const next = (turn.shown + 1) % turn.replies.length;
    return [
      reply.content && copyButton(reply.content),
      reply.ending.kind !== "failed" && this.#onLast("Ask again", () => chat.askAgain()),
      turn.replies.length > 1 && this.#onLast(`Reply ${turn.shown + 1} of ${turn.replies.length} ›`, () => chat.choose(next)),
      reply.spans.length > 0 && toggle,
      parts.length > 0 && this.#command("Rerun plain and cold", () => chat.check(this)),
    ];
  }

  #receipt(runs) {
    const file = `receipt-${runs.at(-1).hash.slice(0, 8)}.${runs.length > 1 ? "jsonl" : "json"}`;
    const seeds = [...new Set(runs.map((run) => run.seed))].join(", ");
    return [
      make("span", {}, "Seed ", make("code", { className: "seed" }, seeds)),
      button("Save receipt", () => download(file, runs.map((run) => `${run.receipt}\n`).join(""))),
      make("span", {}, "Check it with ", make("code", { className: "command" }, `verbatim replay ${file}`)),
    ];
  }
}
