"use strict";
const KEYS = "1234567890abcdefghijklmnopqrstuvwxyz";
const getElement = (id) => document.getElementById(id);
const { cards, classes, multiLabel, key, tableName } = JSON.parse(getElement("data").textContent);
// `labels` holds a list of class names for each image, or null if it has no label.
const state = JSON.parse(localStorage.getItem(key)) ?? { index: 0, labels: cards.map(() => null), classes, multiLabel };

function createButton(name, index) {
  const button = document.createElement("button");
  const shortcut = document.createElement("kbd");
  shortcut.textContent = KEYS[index] ?? "";
  button.append(shortcut, name);
  button.setAttribute("aria-pressed", state.labels[state.index]?.includes(name) ?? false);
  button.onclick = () => assignClass(name);
  return button;
}

function showImage(index) {
  state.index = Math.max(0, Math.min(index, cards.length - 1));
  localStorage.setItem(key, JSON.stringify(state));
  const card = cards[state.index];
  const labelledCount = state.labels.filter(Boolean).length;
  getElement("picture").src = card.picture;
  getElement("id").textContent = card.id;
  getElement("guess").textContent = card.guess ? `Model's guess: ${card.guess.join(", ") || "none"}` : "";
  getElement("count").textContent = `Image ${state.index + 1} of ${cards.length}; ${labelledCount} labelled`;
  getElement("progress").value = labelledCount / cards.length;
  getElement("multi").checked = state.multiLabel;
  getElement("classes").replaceChildren(...state.classes.map(createButton));
  getElement("names").replaceChildren(...state.classes.map((name) => new Option(name)));
  document.activeElement.blur();
}

function setLabel(names, step) {
  state.labels[state.index] = names;
  showImage(state.index + step);
}

function assignClass(name) {
  const names = state.labels[state.index] ?? [];
  if (!state.multiLabel) setLabel([name], 1);
  else setLabel(names.includes(name) ? names.filter((other) => other !== name) : [...names, name], 0);
}

function formatCell(text) {
  // As in hopool's other tables, an apostrophe keeps a spreadsheet from running the text as a formula.
  const isFormula = /^\s*[=+\-@]|^[\t\r]/.test(text) && !/^[+-]?\d+(\.\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function formatLabel(names) {
  if (!names) return "";
  // A list is unambiguous where a name contains a separator, and can be empty.
  return state.multiLabel || names.length !== 1 || /[,;|]/.test(names[0]) ? JSON.stringify(names) : names[0];
}

function saveTable() {
  const rows = cards.map((card, index) => `${formatCell(card.id)},${formatCell(formatLabel(state.labels[index]))}\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeffid,label\n", ...rows], { type: "text/csv" }));
  link.download = tableName;
  link.click();
  document.activeElement.blur();
}

const actions = {
  ArrowLeft: () => showImage(state.index - 1),
  ArrowRight: () => showImage(state.index + 1),
  Backspace: () => setLabel(null, 0),
  Enter: () => setLabel(state.labels[state.index] ?? cards[state.index].guess ?? (state.multiLabel ? [] : null), 1),
  "/": () => getElement("name").focus(),
};

document.onkeydown = (event) => {
  const isForControl = event.target.id === "name" || (event.key === "Enter" && event.target !== document.body);
  if (isForControl || event.ctrlKey || event.metaKey || event.altKey) return;
  const name = state.classes[[...KEYS].indexOf(event.key.toLowerCase())];
  const action = actions[event.key] ?? (name === undefined ? null : () => assignClass(name));
  if (action) {
    event.preventDefault();
    action();
  }
};
getElement("form").onsubmit = (event) => {
  event.preventDefault();
  const typed = getElement("name").value.trim();
  if (!typed) return;
  const name = state.classes.find((other) => other.toLowerCase() === typed.toLowerCase()) ?? typed;
  if (!state.classes.includes(name)) state.classes.push(name);
  getElement("name").value = "";
  assignClass(name);
};
getElement("multi").onchange = (event) => {
  state.multiLabel = event.target.checked;
  showImage(state.index);
};
getElement("previous").onclick = actions.ArrowLeft;
getElement("next").onclick = actions.ArrowRight;
getElement("save").onclick = saveTable;
showImage(state.index);
