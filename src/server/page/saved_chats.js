// Chats are kept in the browser, for this server's address. IndexedDB has room for images, which localStorage has not.

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database;
async function store(mode) {
  database ??= settled(Object.assign(indexedDB.open("outrider", 1), {
    onupgradeneeded: ({ target }) =>
      target.result.createObjectStore("chats", { keyPath: "id" }).createIndex("listing", ["updated", "title"]),
  }));
  return (await database).transaction("chats", mode).objectStore("chats");
}

// A full disk shows only when the transaction ends.
async function change(action) {
  const { transaction } = action(await store("readwrite"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

export const saveChat = (chat) => change((chats) => chats.put(chat));
export const deleteChat = (id) => change((chats) => chats.delete(id));
export const loadChat = async (id) => settled((await store("readonly")).get(id));

// Their ids and titles, newest first. The chats themselves are not read.
export async function listChats() {
  const request = (await store("readonly")).index("listing").openKeyCursor(null, "prev");
  const chats = [];
  for (let cursor = await settled(request); cursor; cursor = await settled(request)) {
    chats.push({ id: cursor.primaryKey, title: cursor.key[1] });
    cursor.continue();
  }
  return chats;
}
