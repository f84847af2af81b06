// The chat. Text from the model or the user only ever reaches the page as text nodes.
import { allowAttachments, attachments, setAttachments } from "./attachments.js";
import { poll } from "./charts.js";
import { $, add, addButton, addCopyButton, notify, url } from "./dom.js";
import { addTinted, showMarkdown } from "./markdown.js";
import { deleteChat, listChats, loadChat, saveChat } from "./saved_chats.js";

const REDRAW_MS = 50;
const SAVE_MS = 1000;
const TITLE_CHARACTERS = 48;

// A user's turn is {role, content, images}. A reply is {role, content, reasoning_content, drafted, note, failed}, where
// `drafted` has a "0" or "1" for each character of those two texts.
const newChat = (system) => ({ id: `${Date.now()} ${Math.random()}`, title: "", updated: 0, system, turns: [] });

let chat = newChat("");
let running = null;  // {controller, done} while a reply streams
let editing = null;  // {index, draft} while the composer holds an earlier message
let models = [];

// Talking to the server

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The connection was lost.");
}

function describe({ usage, timings, speculation, choices, warnings = [] }) {
  const parts = [`${usage.completion_tokens} tokens`];
  if (timings.decode_seconds > 0) {
    parts.push(`${Math.round((usage.completion_tokens - 1) / timings.decode_seconds)} tokens/s`);
  }
  if (speculation.drafted > 0) parts.push(`${speculation.accepted} of ${speculation.drafted} drafts accepted`);
  if (speculation.reason) parts.push(speculation.reason);
  if (choices[0].finish_reason === "length") parts.push("cut off at the limit on its length");
  return [...parts, ...warnings].join(" · ");
}

function message({ role, content, reasoning_content, images = [] }) {
  if (images.length === 0) return { role, content, reasoning_content };
  const parts = images.map((source) => ({ type: "image_url", image_url: { url: source } }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}

async function streamReply(turns, reply, signal, onGrowth) {
  const system = chat.system.trim() ? [{ role: "system", content: chat.system }] : [];
  const response = await fetch(url("v1/chat/completions"), {
    method: "POST",
    signal,
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({
      model: $("#models").value || undefined,
      messages: [...system, ...turns.map(message)],
      stream: true,
      stream_options: { include_draft_spans: true },
      speculation: $("#speculation").value,
      temperature: $("#temperature").value === "" ? null : Number($("#temperature").value),
      chat_template_kwargs: { enable_thinking: $("#thinking").checked },
    }),
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  for await (const chunk of events(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    const key = chunk.choices[0].delta.reasoning_content ? "reasoning_content" : "content";
    for (const { text, drafted } of chunk.draft_spans ?? []) {
      reply[key] += text;
      reply.drafted[key] += (drafted ? "1" : "0").repeat(text.length);
    }
    if (chunk.usage) reply.note = describe(chunk);
    onGrowth();
  }
}

async function readModels() {
  const response = await fetch(url("v1/models"));
  if (!response.ok) throw new Error((await response.json()).error.message);
  const chosen = $("#models").value;
  models = (await response.json()).data;
  $("#models").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
  $("#models").hidden = models.length < 2;
  showModel();
}

function showModel() {
  const { id, context_length, input_modalities } = models[$("#models").selectedIndex];
  const context = context_length && `context of ${context_length.toLocaleString("en")} tokens`;
  $("#model").textContent = [models.length < 2 && id, context].filter(Boolean).join(" · ");
  // A model that is not loaded yet may not say.
  allowAttachments(input_modalities?.includes("image") ?? true);
}

// Showing the chat

function addQuestion(turn, index) {
  const article = add($("#chat"), "article", index >= editing?.index ? "replaced" : "");
  const bubble = add(article, "div", "user");
  for (const src of turn.images) Object.assign(add(bubble, "img"), { src, alt: "An attached image" });
  add(bubble, "div", "", turn.content);
  const actions = add(article, "div", "actions");
  addCopyButton(actions, "Copy", turn.content);
  if (!running) addButton(actions, "Edit", () => edit(index));
}

// Gives a function that shows what the reply has gained since.
function addReply(turn, index) {
  const live = running && turn === chat.turns.at(-1);
  const article = add($("#chat"), "article", index > editing?.index ? "replaced" : "");
  const thoughts = Object.assign(add(article, "details"), { open: Boolean(live) || !turn.content });
  add(thoughts, "summary", "", "Thinking");
  const [reasoning, answer] = [add(thoughts, "div", "text"), add(article, "div", "answer")];
  if (!live) {
    const actions = add(article, "div", "actions");
    addCopyButton(actions, "Copy", turn.content);
    if (!running && turn === chat.turns.at(-1)) addButton(actions, "Retry", () => ask(index - 1, chat.turns[index - 1]));
    add(actions, "footer", turn.failed ? "error" : "", turn.note);
  }
  let shown = 0;
  const update = () => {
    thoughts.hidden = !turn.reasoning_content;
    addTinted(reasoning, turn.reasoning_content, turn.drafted.reasoning_content, shown);
    shown = turn.reasoning_content.length;
    showMarkdown(answer, turn.content, turn.drafted.content);
  };
  update();
  return update;
}

// Follows the end of the chat through a change, unless the user has scrolled away from it.
function following(change) {
  const box = $("#chat");
  const top = box.scrollTop;
  const wasAtEnd = box.scrollHeight - top - box.clientHeight < 40;
  const result = change();
  box.scrollTop = wasAtEnd ? box.scrollHeight : top;
  return result;
}

// Gives the function that updates the last reply.
function showChat() {
  $("#send").textContent = running ? "Stop" : "Send";
  $("#cancel").hidden = !editing;
  return following(() => {
    $("#chat").replaceChildren();
    return chat.turns.map((turn, index) => (turn.role === "user" ? addQuestion : addReply)(turn, index)).at(-1);
  });
}

const scrollToEnd = () => ($("#chat").scrollTop = $("#chat").scrollHeight);

// Asking

const composed = () => ({ role: "user", content: $("#prompt").value, images: attachments() });
const isEmpty = ({ content, images }) => !content.trim() && images.length === 0;

function compose({ content = "", images = [] } = {}) {
  $("#prompt").value = content;
  setAttachments(images);
}

function edit(index) {
  editing = { index, draft: editing?.draft ?? composed() };
  compose(chat.turns[index]);
  showChat();
  $("#prompt").focus();
}

function endEditing() {
  if (editing) compose(editing.draft);
  editing = null;
}

// Puts `question` and its reply in place of the turns from `index` on. If no reply comes, nothing is lost: those turns
// come back, and so does the composer's message.
function ask(index, question) {
  const [before, edited] = [chat.turns, editing];
  const isRetry = question === before[index];
  const drafted = { content: "", reasoning_content: "" };
  const reply = { role: "assistant", ...drafted, drafted, note: "Interrupted", failed: false };
  if (!isRetry) compose();
  endEditing();
  notify("");
  chat.turns = [...before.slice(0, index), question, reply];
  running = { controller: new AbortController() };
  const { signal } = running.controller;
  const update = showChat();
  scrollToEnd();
  save();

  let [redraw, saved] = [null, Date.now()];
  const onGrowth = () => {
    redraw ??= setTimeout(() => {
      redraw = null;
      following(update);
      if (Date.now() - saved < SAVE_MS) return;
      saved = Date.now();
      keep(saveChat(chat));
    }, REDRAW_MS);
  };
  const onFailure = (error) => {
    Object.assign(reply, { note: signal.aborted ? "Stopped" : error.message, failed: !signal.aborted });
    if (reply.content || reply.reasoning_content) return;
    chat.turns = before;
    if (reply.failed) notify(reply.note);
    if (isRetry) return;
    const typed = composed();
    editing = edited && { index, draft: typed };
    const content = [question.content, typed.content].filter(Boolean).join("\n\n");
    compose(edited ? question : { content, images: [...question.images, ...typed.images] });
  };
  const finish = () => {
    clearTimeout(redraw);
    running = null;
    showChat();
  };
  running.done = streamReply(chat.turns.slice(0, -1), reply, signal, onGrowth).then(
    () => save().then(finish),  // a reply that looks finished must survive a reload
    (error) => {
      onFailure(error);
      finish();
      return save();
    },
  );
}

async function stop() {
  running?.controller.abort();
  await running?.done;
}

// Saved chats

const keep = (promise) => promise.catch((error) => notify(`The browser could not keep the chats: ${error.message || error.name}`));

async function save() {
  const [first] = chat.turns;
  chat.title = first ? [...first.content.trim()].slice(0, TITLE_CHARACTERS).join("") || "An image" : "";
  chat.updated = Date.now();
  await keep(first ? saveChat(chat) : deleteChat(chat.id));
  await showList();
}

async function showList() {
  const saved = (await keep(listChats())) ?? [];
  const isSaved = saved.some(({ id }) => id === chat.id);
  const entries = isSaved ? saved : [{ id: chat.id, title: "Untitled" }, ...saved];
  $("#chats").replaceChildren(...entries.map(({ id, title }) => new Option(title, id, false, id === chat.id)));
  $("#delete").disabled = !isSaved;
}

// Opens a saved chat, or else a new one with the system prompt that was last typed.
async function open(id) {
  await stop();
  endEditing();
  notify("");
  chat = (id && (await keep(loadChat(id)))) || newChat(localStorage.getItem("system") ?? "");
  sessionStorage.setItem("chat", chat.id);
  $("#system").value = chat.system;
  showChat();
  scrollToEnd();
  await showList();
  $("#prompt").disabled = $("#system").disabled = false;
  $("#prompt").focus();
}

$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) stop();
  else if (!isEmpty(composed())) ask(editing?.index ?? chat.turns.length, composed());
});
$("#prompt").addEventListener("keydown", (event) => {
  if (event.key === "Escape") $("#cancel").click();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("#composer").requestSubmit();
});
$("#cancel").addEventListener("click", () => {
  endEditing();
  showChat();
});
$("#system").addEventListener("input", ({ target }) => {
  chat.system = target.value;
  localStorage.setItem("system", chat.system);
  if (chat.turns.length) keep(saveChat(chat));
});
$("#models").addEventListener("change", showModel);
$("#chats").addEventListener("change", ({ target }) => open(target.value));
$("#clear").addEventListener("click", () => open());
$("#delete").addEventListener("click", async () => {
  if (!confirm(`Delete "${chat.title}"?`)) return;
  await stop();
  await keep(deleteChat(chat.id));
  await open();
});

function setTint(on) {
  $("#tint").checked = on;
  $("#chat").classList.toggle("untinted", !on);
  localStorage.setItem("tint", on);
}
$("#tint").addEventListener("change", ({ target }) => setTint(target.checked));

setTint(localStorage.getItem("tint") !== "false");
poll(readModels);
open(sessionStorage.getItem("chat"));
