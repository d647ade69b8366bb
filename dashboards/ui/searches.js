let payload;

function loadPayload(newPayload) {
  payload = newPayload;
}

const getReportUrl = (names) =>
  `/report?${new URLSearchParams(names.map((name) => ["search", name]))}`;

function toggleViewValue(name, value) {
  const values = new Set(viewState.getAll(name));
  if (!values.delete(value)) values.add(value);
  updateViewState({ [name]: [...values] });
}

function createNameCell({ name }) {
  const checkbox = createElement("input", {
    type: "checkbox",
    id: `select-${name}`,
    ariaLabel: `Select ${name}`,
    onchange: () => toggleViewValue("select", name),
  });
  const link = createElement("a", { id: `open-${name}`, href: getReportUrl([name]) }, name);
  return createElement("span", {}, checkbox, link);
}

function createTagButton(tag, id, label = tag) {
  const ariaPressed = viewState.getAll("tag").includes(tag);
  const onclick = () => toggleViewValue("tag", tag);
  return createElement("button", { className: "tag", id, ariaPressed, onclick }, label);
}

const buildColumn = (key, options) => ({ key, name: key, getValue: (row) => row[key], ...options });
const countFinishedTrials = ({ trials }) =>
  Object.entries(trials)
    .filter(([state]) => !["running", "interrupted"].includes(state))
    .reduce((total, [, count]) => total + count, 0);

const COLUMNS = [
  buildColumn("name", { className: "left", createCell: createNameCell }),
  buildColumn("state", {
    className: "left",
    createCell: ({ state }) => createElement("span", { className: `state ${state}` }, state),
  }),
  buildColumn("score", { format: formatScore, initialOrder: -1 }),
  buildColumn("objective", {
    className: "left",
    getValue: ({ metric, direction }) => `${metric} (${direction})`,
    format: truncateText,
  }),
  buildColumn("verdict", { className: "left", format: (text) => text.replaceAll("_", " ") }),
  buildColumn("trials", {
    getValue: countFinishedTrials,
    createCell: (row) => `${formatValue(countFinishedTrials(row))} of ${formatValue(row.budget)}`,
  }),
  buildColumn("model", { className: "left", format: truncateText }),
  buildColumn("started", {
    name: "started (UTC)",
    initialOrder: -1,
    getValue: (row) => new Date(1000 * row.created_at).toISOString(),
    format: (time) => time.slice(0, 16).replace("T", " "),
  }),
  buildColumn("tags", {
    className: "left tags",
    getValue: ({ tags }) => tags.join(", ") || null,
    createCell: ({ name, tags }) =>
      createElement("span", {}, ...tags.map((tag) => createTagButton(tag, `tag-${name}-${tag}`))),
  }),
  buildColumn("note", {
    className: "left search-note",
    format: (note) => truncateText(note ?? "", 240),
  }),
];

/** A search passes if it has every chosen tag, and every typed word is in one of its texts. */
function passesFilter({ name, model, state, tags, note }) {
  const text = [name, model, state, note, ...tags].join("\n").toLowerCase();
  const words = (viewState.get("text") ?? "").toLowerCase().split(/\s+/);
  return (
    words.every((word) => text.includes(word)) &&
    viewState.getAll("tag").every((tag) => tags.includes(tag))
  );
}

function drawSelection() {
  const knownNames = new Set(payload.searches.map(({ name }) => name));
  const names = [...new Set(viewState.getAll("select"))].filter((name) => knownNames.has(name));
  for (const tableRow of getElement("searches").querySelectorAll("tbody tr")) {
    const isSelected = names.includes(tableRow.dataset.search);
    tableRow.querySelector("input").checked = tableRow.classList.toggle("selected", isSelected);
  }
  const link = getElement("compare");
  const canCompare = names.length > 1 && names.length <= payload.max_selected;
  link.textContent = canCompare
    ? `Compare ${names.length} searches`
    : `Select 2 to ${payload.max_selected} to compare`;
  if (canCompare) link.href = getReportUrl(names);
  else link.removeAttribute("href");
  getElement("clear-selection").disabled = !names.length;
  getElement("clear-selection").onclick = () => updateViewState({ select: null });
}

function drawSearches() {
  const sorting = getSorting(COLUMNS, "started");
  const matching = sortRows(payload.searches.filter(passesFilter), sorting);
  drawTable("searches", COLUMNS, matching, sorting, ({ name }) => ({ search: name }));
  drawSelection();
  syncInput(getElement("text"), "text");
  replaceContent(
    getElement("active-tags"),
    ...viewState.getAll("tag").map((tag) => createTagButton(tag, `active-${tag}`, `${tag} ×`)),
  );
  getElement("row-range").textContent = `${matching.length} of ${payload.searches.length}`;
  getElement("empty").hidden = payload.searches.length > 0;
  getElement("download-csv").onclick = () => downloadCsv("searches.csv", COLUMNS, matching);
}

const VIEWS = [
  [drawSearches, "text", "tag", "sort", "order"],
  [drawSelection, "select"],
];
