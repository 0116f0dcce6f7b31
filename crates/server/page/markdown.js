// A reply's Markdown, as elements. This is the only place where a model's text becomes anything but a text node.

import { copyButton, make } from "./dom.js";
import { Marked } from "./vendor/marked.js";
import DOMPurify from "./vendor/purify.js";

const marked = new Marked({
  breaks: true,
  // HTML in a reply is shown as it was written.
  tokenizer: { html() {}, tag() {} },
  renderer: {
    // Fetching an image would tell its host whatever the model put in its address.
    image({ href, text }) {
      const label = `Image: ${text || href}`;
      return this.link({ href, text: label, tokens: [{ type: "text", raw: label, text: label }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

/** Nothing here can run, fetch or take input. */
const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["href", "start", "align"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: /^(https?|mailto):/i,
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

function render(block) {
  const fragment = DOMPurify.sanitize(marked.parser([block]), ALLOWED);
  for (const link of fragment.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const code of fragment.querySelectorAll("pre")) {
    const frame = make("div", { className: "listing" }, copyButton(code.textContent.replace(/\n$/, "")));
    code.replaceWith(frame);
    frame.append(code);
  }
  return make("div", { className: "block" }, fragment);
}

/** Gives a function that shows a text in `parent`. As the text grows, only the blocks that changed are made again. */
export function markdownIn(parent) {
  let shown = [];
  return (text) => {
    try {
      const all = marked.lexer(text);
      const blocks = all.filter((block) => block.type !== "space" && block.type !== "def");
      // A link's definition may come after the block that uses it.
      const sources = blocks.map((block) => `${Object.keys(all.links).length} ${block.raw}`);
      let same = 0;
      while (same < sources.length && sources[same] === shown[same]) same++;
      while (parent.children.length > same) parent.lastChild.remove();
      parent.append(...blocks.slice(same).map(render));
      shown = sources;
    } catch {
      // Thousands of nested quotes or lists overflow the parser's stack.
      parent.replaceChildren(make("p", { className: "raw" }, text));
      shown = [];
    }
  };
}
