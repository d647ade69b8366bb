// A field's filter is up to three entries of the view state: "min.KEY" and "max.KEY" for numbers,
// and one "only.KEY" for each other accepted value.
const FILTER_KEYS = ["min", "max", "only"];

const getFilterFields = () => [stateField, ...objectiveFields, ...searchedFields];

/** Returns the filter of `field`, or null. A bound that is empty or not a number is ignored. */
function getFilter({ key }) {
  const [min, max] = ["min", "max"].map((name) => parseBound(viewState.get(`${name}.${key}`)));
  const only = viewState.getAll(`only.${key}`);
  const hasRange = !Number.isNaN(min) || !Number.isNaN(max);
  if (!hasRange && !only.length) return null;
  const accepts = (value) =>
    isNumber(value)
      ? hasRange && !(value < min) && !(value > max)
      : only.includes(getValueKey(value));
  return { min, max, hasRange, accepts };
}

const parseBound = (text) => (text?.trim() ? Number(text) : NaN);

function setFilter({ key }, { min = null, max = null, only = null } = {}) {
  updateViewState({ [`min.${key}`]: min, [`max.${key}`]: max, [`only.${key}`]: only, page: null });
}

function clearFilters() {
  const names = getViewEntries([...FILTER_KEYS, "page"]).map(([name]) => [name, null]);
  updateViewState(Object.fromEntries(names));
}

const hasFilters = () => getFilterFields().some(getFilter);

function applyFilters(candidates) {
  return getFilterFields().reduce((remaining, field) => {
    const filter = getFilter(field);
    return filter ? remaining.filter((trial) => filter.accepts(field.getValue(trial))) : remaining;
  }, candidates);
}

function createFilterControls({ key, name, hasNumbers, categories }) {
  const createBoundInput = (bound) =>
    createElement("input", {
      type: "text",
      id: `${bound}.${key}`,
      placeholder: bound,
      ariaLabel: `${name} ${bound}`,
      autocomplete: "off",
    });
  const createCheckbox = ([value, label]) => {
    // An id of the form name=value would be the URL fragment's target, and be scrolled to.
    const properties = { type: "checkbox", id: `only.${key}:${value}`, name: `only.${key}`, value };
    return createElement("label", {}, createElement("input", properties), label);
  };
  return createElement(
    "fieldset",
    {},
    createElement("legend", {}, name),
    ...(hasNumbers ? ["min", "max"].map(createBoundInput) : []),
    ...categories.map(createCheckbox),
  );
}

let filterLayout = null;

/** Rebuilds the controls only when their choices change, so that typing is not interrupted. */
function drawFilterControls() {
  const container = getElement("filters");
  const groups = getFilterFields().map((field) => {
    const values = getDistinctValues(
      field,
      objectiveFields.includes(field) ? scoredTrials : trials,
    );
    const categories = values
      .filter((value) => !isNumber(value))
      .map((value) => [getValueKey(value), formatParam(value)]);
    return { key: field.key, name: field.name, hasNumbers: values.some(isNumber), categories };
  });
  if (filterLayout === null) container.parentElement.open = hasFilters();
  if (filterLayout !== toText(groups))
    replaceContent(container, ...groups.map(createFilterControls));
  filterLayout = toText(groups);
}

function syncFilterControls() {
  for (const input of getElement("filters").querySelectorAll("[type=text]")) {
    syncInput(input, input.id);
    input.ariaInvalid = input.value.trim() !== "" && Number.isNaN(parseBound(input.value));
  }
  for (const checkbox of getElement("filters").querySelectorAll("[type=checkbox]")) {
    const { name, value } = checkbox;
    checkbox.checked = viewState.getAll(name).includes(value);
    checkbox.onchange = () => {
      const others = viewState.getAll(name).filter((other) => other !== value);
      updateViewState({ [name]: checkbox.checked ? [...others, value] : others, page: null });
    };
  }
  const names = getFilterFields().flatMap((field) => (getFilter(field) ? [field.name] : []));
  getElement("filter-names").textContent = names.length ? `: ${names.join(", ")}` : "";
  for (const button of document.querySelectorAll(".clear-filters"))
    Object.assign(button, { hidden: !names.length, onclick: clearFilters });
}
