// One chat: its turns, and the one thing at a time that it asks of the server.
//
// A turn keeps every reply to its question. The model sees the one that is `shown`, and not the first `skipped` turns.

import { Card } from "./card.js";
import { make } from "./dom.js";
import { areSameImages, contentOf } from "./images.js";
import { check, emptyReply, hasText, write } from "./reply.js";
import { deleteChat, newId, saveTurn } from "./store.js";

const TITLE_LENGTH = 80;
const PAINT_MS = 40;
const SAVE_MS = 1000;

/** Runs `work` some time after it is asked for, once for many askings, and for at most a fifth of the time. */
function paced(leastMs, work) {
  let [timer, pause] = [undefined, leastMs];
  const run = () => {
    const began = performance.now();
    work();
    [timer, pause] = [undefined, Math.max(leastMs, 4 * (performance.now() - began))];
  };
  return { ask: () => (timer ??= setTimeout(run, pause)), cancel: () => clearTimeout(timer) };
}

const wasNeverAnswered = (reply) => !hasText(reply) && ["failed", "full"].includes(reply.ending.kind);

export class Chat {
  element = make("div", { className: "chat" });
  #cards = [];
  /** While it is busy: the card, the activity, and the means to stop it. */
  #busy;
  #isDeleted = false;

  /** `host` is the page around it: see main.js. */
  constructor(id, turns, host) {
    Object.assign(this, { id, host });
    for (const turn of turns) this.#add(turn);
    this.show();
  }

  get isBusy() {
    return this.#busy !== undefined;
  }

  get canSkipMore() {
    return this.#last.turn.skipped < this.#cards.length - 1;
  }

  get #last() {
    return this.#cards.at(-1);
  }

  isLast(card) {
    return card === this.#last;
  }

  show() {
    for (const card of this.#cards) card.show(card === this.#busy?.card ? this.#busy.activity : undefined);
  }

  stop() {
    this.#busy?.controller.abort();
  }

  async delete() {
    this.#isDeleted = true;
    this.stop();
    await deleteChat(this.id);
  }

  ask(question, images) {
    if (this.isBusy) return;
    const isRepeated = this.#last?.turn.question === question && areSameImages(this.#last.turn.images, images);
    if (isRepeated && wasNeverAnswered(this.#last.reply)) return this.askAgain();
    const skipped = this.#last?.turn.skipped ?? 0;
    this.#add({ chat: this.id, id: newId(), question, images, replies: [emptyReply()], shown: 0, skipped });
    this.#write();
  }

  /** The earlier replies stay, unless they are empty. */
  askAgain(settings) {
    const { turn, reply } = this.#last;
    if (wasNeverAnswered(reply)) this.host.takeBack(turn);
    turn.replies = [...turn.replies.filter(hasText), emptyReply()];
    turn.shown = turn.replies.length - 1;
    this.#write(settings);
  }

  continueLast() {
    const { reply } = this.#last;
    // Reasoning cannot be taken up half-way, but its seed gives it again.
    if (!reply.content) return this.askAgain({ seed: reply.parts[0].run?.seed, max_tokens: -1 });
    this.#write({ continue_final_message: true, add_generation_prompt: false });
  }

  skipOldest() {
    const { turn } = this.#last;
    turn.skipped = Math.ceil((turn.skipped + this.#cards.length - 1) / 2);
    this.askAgain();
  }

  choose(index) {
    this.#last.turn.shown = index;
    this.show();
    this.#save(this.#last);
  }

  check(card) {
    return this.#do(card, "checking", async (signal) => {
      let tokens = 0;
      const paint = paced(PAINT_MS, () => card.showRerun(tokens));
      const count = (sofar) => {
        tokens = sofar;
        paint.ask();
      };
      card.reply.verdict = await check(card.reply, count, signal);
      paint.cancel();
    });
  }

  #add(turn) {
    this.#cards.push(new Card(turn, this));
    this.element.append(this.#last.element);
  }

  /** Up to the last question, and the reply to it if that has begun. */
  #messages() {
    const seen = this.#cards.slice(this.#last.turn.skipped);
    return seen
      .filter((card) => this.isLast(card) || !wasNeverAnswered(card.reply))
      .flatMap(({ turn, reply: { content, reasoning } }) => [
        { role: "user", content: contentOf(turn) },
        ...(content ? [{ role: "assistant", content, ...(reasoning && { reasoning_content: reasoning }) }] : []),
      ]);
  }

  async #write(settings) {
    const [card, messages, chosen] = [this.#last, this.#messages(), this.host.settings()];
    const requestFor = (model) => ({ messages, ...model.chat_sampling, ...chosen, ...settings });
    const paint = paced(PAINT_MS, () => this.host.following(() => card.showText()));
    const save = paced(SAVE_MS, () => this.#save(card));
    await this.#do(card, "writing", async (signal) => {
      this.host.showEnd();
      this.#save(card);
      await write(card.reply, requestFor, () => [paint, save].forEach(({ ask }) => ask()), signal);
      [paint, save].forEach(({ cancel }) => cancel());
    });
    if (wasNeverAnswered(card.reply)) this.host.giveBack(card.turn);
  }

  async #do(card, activity, work) {
    const become = (busy) => {
      this.#busy = busy;
      this.host.following(() => this.show());
      this.host.showActivity();
    };
    const controller = new AbortController();
    become({ card, activity, controller });
    await work(controller.signal);
    await this.#save(card);
    become(undefined);
  }

  async #save(card) {
    if (this.#isDeleted) return;
    const { question, images } = this.#cards[0].turn;
    await saveTurn(card.turn, (question.trim() || images[0].name).slice(0, TITLE_LENGTH));
    this.host.showChats();
  }
}
