// A page's scripts are concatenated into one module, starting with this file.

const getElement = (id) => document.getElementById(id);
const showCard = (id) => (getElement(`${id}-card`).hidden = false);
const isLive = getElement("live-status") !== null;

/** String `children` become text nodes, so user-supplied names are never parsed as HTML. */
function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Replaces the children of `parent`, and moves the focus to the new element with the same id. */
function replaceContent(parent, ...children) {
  const focusedId = parent.contains(document.activeElement) && document.activeElement.id;
  parent.replaceChildren(...children);
  if (focusedId) getElement(focusedId)?.focus({ preventScroll: true });
}

const truncateText = (text, maxLength = 24) =>
  text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text;
const isNumber = (value) => typeof value === "number";
const isMissing = (value) => value === null || value === undefined;

/** Returns a string as it is, and any other value as JSON. */
const toText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function formatValue(value) {
  if (isMissing(value)) return "–";
  if (!isNumber(value)) return toText(value);
  if (Number.isInteger(value) || Math.abs(value) >= 1000)
    return Math.round(value).toLocaleString("en");
  const rounded = Number(value.toPrecision(3));
  return Math.abs(value) < 1e-4 ? rounded.toExponential() : String(rounded);
}

/** Null is a value of a hyperparameter, and undefined means that the trial lacks it. */
const formatParam = (value) => (value === null ? "null" : formatValue(value));

/** Uses four decimals in the usual score range, so that digits align in a column. */
function formatScore(value) {
  const isSmall = isNumber(value) && Math.abs(value) < 10;
  return isSmall && (value === 0 || Math.abs(value) >= 1e-4)
    ? value.toFixed(4)
    : formatValue(value);
}

const collator = new Intl.Collator("en", { numeric: true });

/** Sort order: numbers ascending, then other values by their text, then missing values. */
function compareValues(first, second) {
  if (isNumber(first) && isNumber(second)) return first - second;
  const getTypeRank = (value) => (isMissing(value) ? 2 : isNumber(value) ? 0 : 1);
  return (
    getTypeRank(first) - getTypeRank(second) || collator.compare(toText(first), toText(second))
  );
}
