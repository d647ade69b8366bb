// The view state (filters, sort order, selection) is stored in the URL fragment and nowhere else.
// Each page defines `loadPayload(payload)` and `VIEWS`, a list of [drawView, ...keys]. A view is
// drawn again when the payload changes, or an entry whose name is one of `keys` or starts "key.".

const parseViewState = () => new URLSearchParams(location.hash.slice(1));
const narrowViewport = matchMedia("(max-width: 640px)");
const drawnStates = new Map();
let viewState = parseViewState();

const getViewEntries = (keys) =>
  [...viewState].filter(([name]) => keys.includes(name.split(".")[0]));

function drawChangedViews() {
  const promises = VIEWS.map(([drawView, ...keys]) => {
    const state = JSON.stringify(getViewEntries(keys));
    if (drawnStates.get(drawView) === state) return;
    drawnStates.set(drawView, state);
    return drawView();
  });
  return Promise.all(promises);
}

function drawAllViews() {
  drawnStates.clear();
  return drawChangedViews();
}

/** Sets each entry of `changes`: a value, a list of values, or null to remove it. */
function updateViewState(changes) {
  for (const [name, values] of Object.entries(changes)) {
    viewState.delete(name);
    for (const value of [values].flat()) if (value !== null) viewState.append(name, value);
  }
  viewState.sort();
  history.replaceState(null, "", `#${viewState}`);
  return drawChangedViews();
}

function showPayload(sourceDocument) {
  loadPayload(JSON.parse(sourceDocument.getElementById("payload").textContent));
  return drawAllViews();
}

/** Lists `fields` in the <select> `id`, and returns the field that the view state chooses. */
function syncDropdown(id, fields) {
  const select = getElement(id);
  const names = fields.map(({ name }) => name);
  if (toText(names) !== toText([...select.options].map(({ value }) => value)))
    select.replaceChildren(...names.map((value) => createElement("option", { value }, value)));
  select.selectedIndex = Math.max(0, names.indexOf(viewState.get(id)));
  select.onchange = () => updateViewState({ [id]: select.value });
  return fields[select.selectedIndex];
}

/** Shows the view state's entry `name` in a text `input`, and stores what the user types. */
function syncInput(input, name) {
  const text = viewState.get(name) ?? "";
  if (input.value !== text) input.value = text;
  input.oninput = () => updateViewState({ [name]: input.value || null, page: null });
}

addEventListener("hashchange", () => {
  viewState = parseViewState();
  drawChangedViews();
});
narrowViewport.addEventListener("change", drawAllViews);
