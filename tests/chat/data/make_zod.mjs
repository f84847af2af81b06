// Writes zod.json: the schemas that zod 4.4 gives for its common types, each with a value that zod takes.
//   npm install zod@4.4 && node make_zod.mjs > zod.json
import * as z from "zod";

const tree = z.object({ name: z.string(), get children() { return z.array(tree); } });
const cases = {
  email: [z.email(), "a.b+c@example.co.uk"],
  url: [z.url(), "https://user@example.com:8080/a/b?q=1#top"],
  uuid: [z.uuid(), "123e4567-e89b-42d3-a456-426614174000"],
  ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  cuid2: [z.cuid2(), "tz4a98xxat96iws9zmbrgj3a"],
  nanoid: [z.nanoid(), "V1StGXR8_Z5jdHi6B-myT"],
  emoji: [z.emoji(), "🙂"],
  base64: [z.base64(), "aGVsbG8="],
  e164: [z.e164(), "+4712345678"],
  hostname: [z.hostname(), "a.example.com"],
  ipv4: [z.ipv4(), "192.0.2.1"],
  ipv6: [z.ipv6(), "2001:db8::1"],
  cidrv4: [z.cidrv4(), "192.0.2.0/24"],
  date: [z.iso.date(), "2024-02-29"],
  time: [z.iso.time(), "12:30:00"],
  datetime: [z.iso.datetime(), "2024-02-29T12:30:00.5Z"],
  offset: [z.iso.datetime({ offset: true }), "2024-02-29T12:30:00+01:00"],
  local: [z.iso.datetime({ local: true }), "2024-02-29T12:30:00Z"],
  duration: [z.iso.duration(), "P1DT2H"],
  affixes: [z.string().startsWith("a.").includes("b").endsWith("c").min(5).max(40), "a. b c"],
  lowercase: [z.string().lowercase(), "a\nb"],
  template: [z.templateLiteral([z.number(), z.enum(["px", "em"])]), "1.5em"],
  int: [z.int(), -9007199254740991],
  multiple: [z.int().positive().multipleOf(5), 123455],
  fraction: [z.number().gt(0).lte(1), 0.00005],
  float32: [z.float32(), 3e38],
  literals: [z.literal(["a", 2, null]), 2],
  optional: [z.object({ a: z.string().nullish(), b: z.boolean().default(true), c: z.never().optional() }), { b: false, a: null }],
  loose: [z.looseObject({ a: z.int() }), { a: 1, more: [2] }],
  record: [z.record(z.string().min(2), z.int()), { ab: 1, cd: 2 }],
  "enum record": [z.record(z.enum(["x", "y"]), z.boolean()), { x: true, y: false }],
  tuple: [z.tuple([z.string(), z.int()], z.boolean()), ["a", 1, true]],
  discriminated: [z.discriminatedUnion("kind", [z.object({ kind: z.literal("a"), n: z.int() }), z.object({ kind: z.literal("b") })]), { kind: "b" }],
  intersection: [z.intersection(z.looseObject({ a: z.int() }), z.looseObject({ b: z.string() })), { a: 1, b: "x" }],
  recursive: [tree, { name: "a", children: [{ name: "b", children: [] }] }],
  json: [z.json(), { a: [1, null, { b: "c" }] }],
};
const lines = Object.entries(cases).map(([name, [type, value]]) => {
  type.parse(value);
  return `${JSON.stringify(name)}: ${JSON.stringify({ schema: z.toJSONSchema(z.object({ value: type })), value: { value } })}`;
});
console.log(`{\n${lines.join(",\n")}\n}`);
