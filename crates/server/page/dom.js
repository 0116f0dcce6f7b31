// Small things that every part of the page does.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const whole = (value) => Math.round(value).toLocaleString("en");

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const button = (label, onclick) => make("button", { type: "button", onclick }, label);

/** A page that a phone reaches over plain HTTP has no `navigator.clipboard`. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const holder = make("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(holder);
  holder.select();
  document.execCommand("copy");
  holder.remove();
}

export function copyButton(text) {
  const element = button("Copy", async () => {
    element.textContent = await copy(text).then(
      () => "Copied",
      () => "Not copied",
    );
    setTimeout(() => (element.textContent = "Copy"), 1500);
  });
  return element;
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
