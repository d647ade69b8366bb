// A column has a `key`, a `name`, `getValue(row)`, and either `format(value)` or `createCell(row)`.
// `className`, `getStyle(row)` and `initialOrder` (1 or -1) are optional.

/** Returns the sort `column` and `order` of the view state. */
function getSorting(columns, defaultKey) {
  const findColumn = (key) => columns.find((column) => column.key === key);
  const column = findColumn(viewState.get("sort")) ?? findColumn(defaultKey);
  const order = viewState.has("order") && (viewState.get("order") === "descending" ? -1 : 1);
  return { column, order: order || (column.initialOrder ?? 1) };
}

/** Missing values sort last in both orders. */
function sortRows(rows, { column: { getValue }, order }) {
  return rows.toSorted(
    (first, second) =>
      isMissing(getValue(first)) - isMissing(getValue(second)) ||
      order * compareValues(getValue(first), getValue(second)),
  );
}

/** Fills the <table> `id`. `getDataset(row)` gives the data attributes of each row. */
function drawTable(id, columns, rows, sorting, getDataset) {
  const getOrderName = (order) => (order > 0 ? "ascending" : "descending");
  const headings = columns.map((column) => {
    const isSorted = column === sorting.column;
    const order = getOrderName(isSorted ? -sorting.order : (column.initialOrder ?? 1));
    const onclick = () => updateViewState({ sort: column.key, order, page: null });
    const ariaSort = isSorted ? getOrderName(sorting.order) : null;
    return createElement(
      "th",
      { className: column.className ?? "", scope: "col", ariaSort },
      createElement("button", { id: `sort-${column.key}`, onclick }, column.name),
    );
  });
  const tableRows = rows.map((row) => {
    const cells = columns.map(({ getValue, format, createCell, className, getStyle }) =>
      createElement(
        "td",
        { className: className ?? "", style: getStyle?.(row) ?? "" },
        createCell?.(row) ?? (format ?? formatValue)(getValue(row)),
      ),
    );
    const tableRow = createElement("tr", {}, ...cells);
    Object.assign(tableRow.dataset, getDataset(row));
    return tableRow;
  });
  replaceContent(
    getElement(id),
    createElement("thead", {}, createElement("tr", {}, ...headings)),
    createElement("tbody", {}, ...tableRows),
  );
}

/** Text that a spreadsheet would evaluate as a formula gets a leading apostrophe. */
function formatCsvCell(value) {
  if (isMissing(value)) return "";
  if (isNumber(value)) return String(value);
  const text = toText(value).replace(/^(?=[\t\r\n]|\s*[=+\-@＝＋－＠])/, "'");
  return `"${text.replaceAll('"', '""')}"`;
}

/** Downloads `rows` with one column per entry of `columns`, headed by its `key`. */
function downloadCsv(fileName, columns, rows) {
  const lines = [
    columns.map(({ key }) => key),
    ...rows.map((row) => columns.map(({ getValue }) => getValue(row))),
  ].map((cells) => `${cells.map(formatCsvCell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "text/csv;charset=utf-8" }));
  createElement("a", { href, download: fileName }).click();
  URL.revokeObjectURL(href);
}
