// What the other scripts share. They are served as one module, and none of them turns a string into markup.

const $ = (selector, within = document) => within.querySelector(selector);
const UNPRINTABLE = /((?![\n\t ])[\p{C}\p{Z}])/gu;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

/** As JSON would write it. */
function escaped(character) {
  return character.replace(/[^]/g, (unit) => "\\u" + unit.charCodeAt(0).toString(16).padStart(4, "0"));
}

/** Nodes for a text, in which no character can hide or reorder the others. */
function visible(text) {
  const control = (character) => element("span", { className: "control" }, escaped(character));
  return text.split(UNPRINTABLE).map((part, index) => (index % 2 ? control(part) : part));
}

/** Gives the text back. Typed JSON is sent as typed, since JavaScript would reorder its keys and turn 1.0 into 1. */
function checked(text, name) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`${name} is not valid JSON: ${error.message}`);
  }
  return text.trim();
}

/** A JSON object from values that are JSON already. Empty ones are left out. */
function object(fields) {
  const pairs = Object.entries(fields).filter(([, value]) => value);
  return `{${pairs.map(([key, value]) => `"${key}": ${value}`).join(", ")}}`;
}
