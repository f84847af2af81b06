// The images of the message that is being written. They are sent as their files' own bytes, which the server judges.
import { $, add, addButton, notify } from "./dom.js";

const TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];
const MOST_BYTES = 20 << 20;  // as Base64, more would not fit in the server's default limit on a request

let images = [];  // data URLs
let allowed = false;

export const attachments = () => images;

export function setAttachments(list) {
  images = list;
  $("#attachments").replaceChildren();
  images.forEach((src, index) => {
    const frame = add($("#attachments"), "span");
    Object.assign(add(frame, "img"), { src, alt: `Image ${index + 1}` });
    addButton(frame, "×", () => setAttachments(images.filter((_, other) => other !== index))).ariaLabel =
      `Remove image ${index + 1}`;
  });
}

export function allowAttachments(modelSees) {
  allowed = modelSees;
  $("#attach").hidden = !allowed;
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

async function attach(files) {
  const refusals = [];
  for (const file of [...files]) {
    try {
      if (!allowed) throw new Error("this model cannot see images");
      // A file without an extension has no type, and the server goes by its bytes.
      if (file.type && !TYPES.includes(file.type)) throw new Error("it is not a JPEG, PNG, WebP or GIF");
      if (file.size > MOST_BYTES) throw new Error(`it is larger than ${MOST_BYTES >> 20} MiB`);
      const source = await dataUrl(file.slice(0, file.size, file.type || "image/png"));
      setAttachments([...images, source]);
    } catch (error) {
      refusals.push(`${file.name} was not attached: ${error.message}.`);
    }
  }
  notify(refusals.join(" "));
}

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy a picture of the text along with it.
  if (files.length === 0 || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
$("#files").accept = TYPES.join();
$("#attach").addEventListener("click", () => $("#files").click());
$("#files").addEventListener("change", ({ target }) => attach(target.files).then(() => (target.value = "")));
