// What the browser keeps: chats in IndexedDB, and the composer's fields in web storage.

import { byId } from "./dom.js";

/** Of the database's records, and in the names of the fields. */
const VERSION = 1;

/** The page works on without storage, and says so. */
function warn() {
  byId("unsaved").hidden = false;
}

const storageKey = (name) => `verbatim-${VERSION}-${name}`;

/** Each tab has its own value, and a new tab starts with the latest of any. */
export function recall(name) {
  try {
    return sessionStorage.getItem(storageKey(name)) ?? localStorage.getItem(storageKey(name));
  } catch {
    return null;
  }
}

/** A secret ends with its tab. */
export function keep(name, value, { isSecret = false } = {}) {
  try {
    sessionStorage.setItem(storageKey(name), value);
    if (!isSecret) localStorage.setItem(storageKey(name), value);
  } catch {
    warn();
  }
}

/** Later ids sort after earlier ones. */
export const newId = () => `${Date.now()}-${crypto.getRandomValues(new Uint32Array(1))[0]}`;

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("verbatim", VERSION);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("chats", { keyPath: "id" });
    // A record for each turn, so that two tabs on one chat add to it and do not overwrite it.
    opening.result.createObjectStore("turns", { keyPath: ["chat", "id"] });
  };
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

/** Gives the result of the request that `work` returns. */
async function transact(mode, work) {
  try {
    const transaction = (await database).transaction(["chats", "turns"], mode);
    const request = work(transaction.objectStore("chats"), transaction.objectStore("turns"));
    transaction.commit();
    await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
    return request.result;
  } catch {
    warn();
    return [];
  }
}

/** An array sorts after every string. */
const turnsOf = (chat) => IDBKeyRange.bound([chat], [chat, []]);

/** The latest first. */
export async function listChats() {
  return (await transact("readonly", (chats) => chats.getAll())).sort((one, other) => other.updated - one.updated);
}

export const loadTurns = (chat) => transact("readonly", (_, turns) => turns.getAll(turnsOf(chat)));

export function saveTurn(turn, title) {
  return transact("readwrite", (chats, turns) => {
    chats.put({ id: turn.chat, title, updated: Date.now() });
    return turns.put(turn);
  });
}

export function deleteChat(chat) {
  return transact("readwrite", (chats, turns) => {
    chats.delete(chat);
    return turns.delete(turnsOf(chat));
  });
}
