// Shows a model's Markdown. marked only splits it into tokens, and the elements are made here from a fixed set of tags.
// No text is ever parsed as HTML, and no address is opened unless the user follows a link.
import { add, addCopyButton } from "./dom.js";

const LEXER = { gfm: true, mangle: false };
const MOST_HIGHLIGHTED = 30_000;  // characters of one block; some grammars are slow on long, odd text
const TAGS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del", hr: "hr", br: "br" };
const ESCAPES = { amp: "&", lt: "<", gt: ">", quot: '"', "#39": "'", "#x27": "'" };
// marked turns leading tabs into spaces, even in code. There a noncharacter stands in for them.
const FENCED = /^[ >]*(`{3,}|~{3,})[^]*?(?:^[ >]*\1|(?![^]))/gm;
const TAB = "\uffff";

hljs.configure({ hideUpgradeWarningAcceptNoSupportOrSecurityUpdates: true });

const unescaped = (text) => text.replace(/&(amp|lt|gt|quot|#39|#x27);/g, (_, name) => ESCAPES[name]);

// Adds text[from, to) to `parent`, tinted where `drafted` has a "1".
export function addTinted(parent, text, drafted, from = 0, to = text.length) {
  for (const run of drafted.slice(from, to).matchAll(/0+|1+/g)) {
    const piece = text.substr(from + run.index, run[0].length);
    if (run[0][0] === "1") add(parent, "span", "drafted", piece);
    else parent.append(piece);
  }
}

// Writes tokens in the order of their source. Tokens have no positions, so each line is sought after the one before.
class Writer {
  constructor(source, drafted, cursor) {
    Object.assign(this, { source, drafted, cursor });
  }

  text(parent, text) {
    for (const line of text.replaceAll(TAB, "\t").split(/(\n)/)) {
      const at = this.source.indexOf(line, this.cursor);
      if (at < 0) {
        parent.append(line);
        continue;
      }
      this.cursor = at + line.length;
      addTinted(parent, this.source, this.drafted, at, this.cursor);
    }
  }

  tokens(parent, tokens = []) {
    for (const token of tokens) {
      if (token.type in TAGS) this.tokens(add(parent, TAGS[token.type]), token.tokens);
      else if (token.type === "heading") this.tokens(add(parent, `h${Math.min(6, token.depth + 1)}`), token.tokens);
      else if (token.type === "codespan") this.text(add(parent, "code"), unescaped(token.text));
      else if (token.type === "escape") this.text(parent, token.raw.slice(1));
      else if (token.type === "link" || token.type === "image") this.link(parent, token);
      else if (token.type === "code") this.code(parent, token);
      else if (token.type === "list") this.list(parent, token);
      else if (token.type === "table") this.table(parent, token);
      else if (token.tokens) this.tokens(parent, token.tokens);
      else if (token.type !== "space") this.text(parent, token.raw);  // text, and HTML, which is shown as written
    }
  }

  // An image becomes a link, since loading it would tell its host what the model chose to put in the address.
  link(parent, token) {
    const bare = !/^!?\[/.test(token.raw);
    const href = bare ? unescaped(token.href) : token.href;
    if (!/^(https?:\/\/|mailto:)/i.test(href)) return this.text(parent, token.raw);
    const link = Object.assign(add(parent, "a"), { href, title: href, target: "_blank", rel: "noopener noreferrer" });
    if (bare || token.type === "image") this.text(link, unescaped(token.text) || href);
    else this.tokens(link, token.tokens);
    if (!bare) this.skipPast(token.raw.slice(token.raw.lastIndexOf("]")));
  }

  skipPast(text) {
    const at = this.source.indexOf(text, this.cursor);
    if (at >= 0) this.cursor = at + text.length;
  }

  code(parent, token) {
    const text = token.text.replaceAll(TAB, "\t");
    const language = (token.lang ?? "").split(/\s/)[0];
    const block = add(parent, "div", "code");
    addCopyButton(add(block, "div", "actions", language), "Copy code", text);
    if (token.codeBlockStyle !== "indented") this.skipPast(token.raw.split("\n")[0].trim());
    const open = [add(add(block, "pre"), "code")];
    if (text.length > MOST_HIGHLIGHTED || !hljs.getLanguage(language)?.contains) return this.text(open[0], text);
    // The highlighter gives escaped text within spans.
    const parts = hljs.highlight(language, text, true).value.matchAll(/<span class="([^"]*)">|<\/span>|([^<]+)/g);
    for (const [, className, piece] of parts) {
      if (piece) this.text(open.at(-1), unescaped(piece));
      else if (className === undefined) open.pop();
      else open.push(add(open.at(-1), "span", className.startsWith("hljs-") ? className : ""));
    }
  }

  list(parent, token) {
    const list = Object.assign(add(parent, token.ordered ? "ol" : "ul"), { start: token.start });
    for (const item of token.items) this.tokens(add(list, "li", "", item.task ? (item.checked ? "☑ " : "☐ ") : ""), item.tokens);
  }

  table(parent, token) {
    const table = add(parent, "table");
    for (const [index, cells] of [token.header, ...token.rows].entries()) {
      const row = add(table, "tr");
      cells.forEach((cell, column) => this.tokens(add(row, index ? "td" : "th", token.align[column] ?? ""), cell.tokens));
    }
  }
}

const shownSource = new WeakMap();  // of each block's element

// Makes `box` show `text`, whose characters were drafted where `drafted` has a "1". While a reply grows, the blocks that
// have not changed are kept, and with them the user's selection.
export function showMarkdown(box, text, drafted) {
  try {
    const guarded = text.replace(FENCED, (code) => code.replaceAll("\t", TAB));
    const blocks = marked.lexer(guarded, { ...LEXER }).filter((token) => token.type !== "space");
    let start = 0;
    blocks.forEach((token, index) => {
      start = Math.max(start, guarded.indexOf(token.raw, start));
      const old = box.children[index];
      if (shownSource.get(old) !== token.raw) {
        const block = add(box, "div");
        new Writer(text, drafted, start).tokens(block, [token]);
        shownSource.set(block, token.raw);
        old?.replaceWith(block);
      }
      if (guarded.startsWith(token.raw, start)) start += token.raw.length;
    });
    while (box.children.length > blocks.length) box.lastChild.remove();
  } catch {
    // Thousands of nested quotes overflow the lexer's stack.
    box.replaceChildren();
    addTinted(add(box, "div"), text, drafted);
  }
}
