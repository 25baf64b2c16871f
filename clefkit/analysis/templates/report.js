// Filters the report's predictions, and shows one page of them at a time.
// Users' text enters the page only as text nodes and properties, never as markup.
"use strict";
const PAGE = 24;
const WORD = /([\p{L}\p{N}_]+)/u;
const byId = (id) => document.getElementById(id);

function make(tag, ...content) {
  const element = document.createElement(tag);
  element.append(...content);
  return element;
}

function wordsOf(text) {
  return text.toLowerCase().split(WORD).filter((_, at) => at % 2);
}

function browse(data) {
  const names = new Map(data.names);
  const form = byId("filters"), fields = form.elements;
  let found = [], start = 0, system = 0;

  // A label is a caption, or a list of CUIs.
  const isText = (label) => typeof label === "string";
  const spaced = (text) => ` ${wordsOf(text).join(" ")}`;
  const searched = new Map();

  // A phrase matches from the start of a word, so that "ct" does not find "fracture".
  function says(label, phrase) {
    return (isText(label) ? [label] : label).some((item) => {
      if (!searched.has(item)) searched.set(item, spaced(isText(label) ? item : `${names.get(item)} ${item} ${data.modalities[item] ?? ""}`));
      return searched.get(item).includes(phrase);
    });
  }

  function inRole(gold, predicted) {
    const added = predicted && !gold, missed = gold && !predicted;
    return { any: gold || predicted, gold, predicted, missed, added }[fields.role.value];
  }

  function hasConcept(row, cui) {
    const predicted = row.predicted[system];
    if (!isText(predicted)) return inRole(row.gold.includes(cui), predicted.includes(cui));
    return inRole(row.concepts.includes(cui), says(predicted, spaced(names.get(cui))));
  }

  function filter() {
    system = Number(fields.system.value);
    const cui = fields.concept.value, typed = fields.word.value.trim().toLowerCase();
    const phrase = spaced(typed), least = fields.least.valueAsNumber, most = fields.most.valueAsNumber;
    const isBounded = !Number.isNaN(least) || !Number.isNaN(most);
    const hasWord = (row) => phrase !== " " && inRole(says(row.gold, phrase), says(row.predicted[system], phrase));
    // Letters alone are a word if some label has it: "cap" is in every ID "Caption_valid" too.
    const isWord = typed && data.rows.some((row) => phrase !== " " && [row.gold, row.predicted[system]].some((label) => says(label, phrase)));
    const isId = (!isWord || /[^\p{L}\s]/u.test(typed)) && data.rows.some((row) => row.id.toLowerCase().includes(typed));
    found = data.rows.filter((row) => {
      const score = row.scores[system];
      if (score === null ? isBounded : score < least || score > most) return false;
      if (cui && !hasConcept(row, cui)) return false;
      return !typed || (isId ? row.id.toLowerCase().includes(typed) : hasWord(row));
    });
    // An image that the metric leaves out has no score, and comes last.
    const order = Number(fields.order.value), rank = (row) => (row.scores[system] === null ? 1e9 : order * row.scores[system]);
    if (order) found.sort((one, other) => rank(one) - rank(other));
    show(0);
  }

  function labelled(label, other) {
    if (!label.length) return make("p", "nothing");
    const marked = (text, isShared) => (isShared ? make("mark", text) : text);
    if (!isText(label)) return make("ul", ...label.map((cui) => make("li", marked(names.get(cui), other.includes(cui)))));
    const shared = new Set(wordsOf(other));
    return make("p", ...label.split(WORD).map((part) => marked(part, shared.has(part.toLowerCase()))));
  }

  function card(row) {
    const article = byId("row").content.firstElementChild.cloneNode(true);
    const part = (selector) => article.querySelector(selector), predicted = row.predicted[system];
    part(".id").append(row.id);
    part(".score").append(row.scores[system]?.toFixed(3) ?? "not scored");
    if (row.picture) Object.assign(part("img"), { src: row.picture, alt: `The image ${row.id}` });
    else part("img").remove();
    part(".attribution").append(row.picture ? row.credit : "");
    part(".gold").append(labelled(row.gold, predicted));
    part(".predicted").append(labelled(predicted, row.gold));
    return article;
  }

  function show(first) {
    start = first;
    const shown = found.slice(start, start + PAGE), count = (number) => number.toLocaleString("en");
    const range = found.length > PAGE ? `${count(start + 1)} to ${count(start + shown.length)} of ` : "";
    byId("count").value = `${range}${count(found.length)} ${found.length === 1 ? "image" : "images"}`;
    byId("rows").replaceChildren(...shown.map(card));
    if (form.getBoundingClientRect().bottom < 0) form.scrollIntoView();
    byId("previous").disabled = start === 0;
    byId("next").disabled = start + PAGE >= found.length;
  }

  for (const [cui, name] of names) fields.concept.add(new Option(name === cui ? cui : `${name} (${cui})`, cui));
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  byId("previous").addEventListener("click", () => show(start - PAGE));
  byId("next").addEventListener("click", () => show(start + PAGE));
  filter();
}

if (byId("predictions-data")) browse(JSON.parse(byId("predictions-data").textContent));
