// The images that go with the next question: pasted, dropped or chosen. Each is its name and a `data:` URL of its file
// as it is, so that the server decodes the same bytes as it would for any other client.

import { button, byId, make } from "./dom.js";

const [tray, chooser, trouble] = [byId("attached"), byId("chooser"), byId("unattached")];
const TYPES = chooser.accept.split(",");

let attached = [];
let modelTakesImages = false;
/** Files are read one after another, so that they keep their order. */
let reading = Promise.resolve();

export const thumbnail = ({ name, url }) => make("img", { src: url, alt: name, title: name });
export const attachedImages = () => attached;
export const areSameImages = (some = [], others = []) =>
  some.length === others.length && some.every(({ url }, index) => url === others[index].url);

/** A question's content, as the chat API takes it. */
export function contentOf({ question, images = [] }) {
  if (images.length === 0) return question;
  return [...images.map(({ url }) => ({ type: "image_url", image_url: { url } })), { type: "text", text: question }];
}

export function setImages(images) {
  attached = images;
  const item = (image) => {
    const remover = button("×", () => setImages(attached.filter((other) => other !== image)));
    return make("li", {}, thumbnail(image), Object.assign(remover, { ariaLabel: `Remove ${image.name}` }));
  };
  tray.replaceChildren(...images.map(item));
  tray.hidden = images.length === 0;
  trouble.hidden = true;
}

export function offerImages(model) {
  modelTakesImages = model.input_modalities.includes("image");
  byId("attach").hidden = !modelTakesImages;
}

const urlOf = (file) =>
  new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });

async function read(files) {
  const problems = new Set();
  for (const file of files) {
    const url = modelTakesImages && TYPES.includes(file.type) && (await urlOf(file));
    if (url) setImages([...attached, { name: file.name, url }]);
    else if (!modelTakesImages) problems.add("This model takes text only.");
    else if (TYPES.includes(file.type)) problems.add(`${file.name} cannot be read.`);
    else problems.add(`${file.name} is not a PNG, JPEG, WebP or GIF.`);
  }
  trouble.textContent = [...problems].join(" ");
  trouble.hidden = problems.size === 0;
}

function attach([...files]) {
  reading = reading.then(() => read(files));
  byId("question").focus();
}

byId("attach").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attach(chooser.files);
  chooser.value = "";
});
addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // A word processor or a spreadsheet adds a picture to the text that was copied.
  if (files.length === 0 || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  attach(files);
});
// Left to itself, the browser would open a dropped file in place of the page.
for (const kind of ["dragover", "drop"]) {
  addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (kind === "drop") attach(event.dataTransfer.files);
  });
}
