export const $ = (selector) => document.querySelector(selector);
// An address with the key in it cannot be the base of a fetch.
export const url = (path) => location.origin + location.pathname + path;

export function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

export function addButton(parent, text, onclick) {
  return Object.assign(add(parent, "button", "", text), { type: "button", onclick });
}

// navigator.clipboard is missing when the page comes over plain HTTP from another machine.
export function addCopyButton(parent, label, text) {
  const button = addButton(parent, label, () => {
    const field = Object.assign(add(document.body, "textarea", "offstage"), { value: text });
    field.select();
    button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    field.remove();
    button.focus();
    setTimeout(() => (button.textContent = label), 1000);
  });
}

export function notify(message) {
  $("#notice").textContent = message;
}
