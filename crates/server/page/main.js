// The page around a chat: the composer, the list of chats, and the panels that a small screen folds away.

import { Chat } from "./chat.js";
import { button, byId, make } from "./dom.js";
import { areSameImages, attachedImages, offerImages, setImages } from "./images.js";
import { watchServer } from "./status.js";
import { keep, listChats, loadTurns, newId, recall } from "./store.js";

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
/** The id of each setting's field, by its name in a request. */
const SETTINGS = { temperature: "temperature", top_p: "top-p", seed: "seed", max_tokens: "limit" };
const MAX_SEED = 2n ** 64n - 1n;

const [turns, box] = [byId("turns"), byId("question")];
/** The open chat, and those that were left while they were busy, which go on. */
const chats = new Map();
let chat;
let listed = "";

/** What a chat may ask of the page. */
const host = {
  /** Those that are filled in. The seed stays as digits. */
  settings() {
    const read = (name, text) => (name === "seed" ? BigInt(text).toString() : Number(text));
    const filled = Object.entries(SETTINGS).filter(([, id]) => byId(id).value.trim() && byId(id).validity.valid);
    return Object.fromEntries(filled.map(([name, id]) => [name, read(name, byId(id).value)]));
  },

  /** Makes a change to the log, and keeps its end in view unless the reader has scrolled away. */
  following(change) {
    const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    change();
    if (wasAtEnd) host.showEnd();
  },

  showEnd() {
    turns.scrollTop = turns.scrollHeight;
  },

  showActivity() {
    byId("send").disabled = chat.isBusy;
    byId("stop").hidden = !chat.isBusy;
  },

  async showChats() {
    const all = await listChats();
    const listing = JSON.stringify([chat.id, all.map(({ id }) => id)]);
    if (listing !== listed) byId("chats").replaceChildren(...all.map(entry));
    listed = listing;
  },

  /** A question that got no reply returns to the box, unless something newer is there. */
  giveBack({ question, images }) {
    if (!box.value && attachedImages().length === 0) setDraft(question, images);
  },

  takeBack({ question, images }) {
    if (box.value === question && areSameImages(attachedImages(), images)) setDraft("");
  },

  startChat() {
    show(new Chat(newId(), [], host));
    box.focus();
  },
};

function setDraft(text, images = []) {
  setImages(images);
  box.value = text;
  keep(box.id, text);
  fitBox();
}

function fitBox() {
  host.following(() => {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight}px`;
  });
}

function showPanel(name) {
  document.body.dataset.panel = name;
  for (const opener of document.querySelectorAll("[data-opens]")) opener.ariaExpanded = opener.dataset.opens === name;
}

function show(next) {
  for (const [id, other] of chats) if (!other.isBusy) chats.delete(id);
  chat = next;
  chats.set(chat.id, chat);
  keep("chat", chat.id);
  turns.replaceChildren(chat.element, byId("welcome"));
  showPanel("");
  host.showEnd();
  host.showActivity();
  host.showChats();
}

const load = async (id) => chats.get(id) ?? new Chat(id, await loadTurns(id), host);

function entry({ id, title }) {
  const opener = button(title, async () => show(await load(id)));
  const remover = button("×", async () => {
    if (!confirm(`Delete "${title}"?`)) return;
    await (await load(id)).delete();
    if (id === chat.id) host.startChat();
    else host.showChats();
  });
  Object.assign(opener, { title, ariaCurrent: id === chat.id });
  Object.assign(remover, { title: "Delete", ariaLabel: `Delete ${title}` });
  return make("li", {}, opener, remover);
}

function checkSeed() {
  const text = byId("seed").value.trim();
  const isValid = text === "" || (/^\d+$/.test(text) && BigInt(text) <= MAX_SEED);
  byId("seed").setCustomValidity(isValid ? "" : `A seed is a whole number from 0 to ${MAX_SEED}.`);
}

/** Gives whether the question was sent. */
function send(question, images = []) {
  if (chat.isBusy || (!question.trim() && images.length === 0)) return false;
  if (!byId("composer").checkValidity()) {
    showPanel("settings");
    return byId("composer").reportValidity();
  }
  showPanel("");
  chat.ask(question, images);
  return true;
}

for (const field of [box, ...Object.values(SETTINGS).map(byId)]) {
  field.value = recall(field.id) ?? "";
  field.addEventListener("input", () => keep(field.id, field.value));
}
checkSeed();
fitBox();
show(await load(recall("chat") ?? newId()));

byId("seed").addEventListener("input", checkSeed);
box.addEventListener("input", fitBox);
addEventListener("resize", fitBox);
box.addEventListener("keydown", (event) => {
  // A phone's keyboard has no Shift-Enter, so there Enter starts a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (send(box.value, attachedImages())) setDraft("");
});
byId("stop").addEventListener("click", () => chat.stop());
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  chat.stop();
  showPanel("");
});
byId("new").addEventListener("click", host.startChat);
addEventListener("focus", host.showChats);
for (const opener of document.querySelectorAll("[data-opens]")) {
  opener.addEventListener("click", () => showPanel(opener.ariaExpanded === "true" ? "" : opener.dataset.opens));
}
for (const [label, question] of Object.entries(EXAMPLES)) byId("welcome").append(button(label, () => send(question)));

watchServer((model) => {
  offerImages(model);
  for (const [name, value] of Object.entries(model.chat_sampling)) byId(SETTINGS[name]).placeholder = value;
});
