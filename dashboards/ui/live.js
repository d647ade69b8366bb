// Polls the page's own URL. On a change, the server-rendered regions that differ are replaced, and
// the views are drawn from the new payload. Controls, scroll positions and the view state persist.
const MIN_POLL_MS = 2000;
const MAX_IDLE_POLL_MS = 10000;
const IDLE_TO_BUSY_RATIO = 4;

/** The HTML of each region as the server sent it, before any script changed it. */
const regionSources = new Map(
  [...document.querySelectorAll("[data-region]")].map(({ id, innerHTML }) => [id, innerHTML]),
);
let liveVersion = getElement("live-status").dataset.version;
let isPointerDown = false;

addEventListener("pointerdown", ({ button }) => (isPointerDown = button === 0), true);
for (const eventType of ["pointerup", "pointercancel", "blur"])
  addEventListener(eventType, () => (isPointerDown = false));

function replaceRegion(region, newRegion) {
  const getScrollAreas = () => [...region.querySelectorAll(".scroll")];
  const offsets = getScrollAreas().map(({ scrollLeft, scrollTop }) => [scrollLeft, scrollTop]);
  const openIds = [...region.querySelectorAll("details[open]")].map(({ id }) => id);
  const charts = [...region.querySelectorAll(".js-plotly-plot")];
  const cardIds = [...region.querySelectorAll(".card[id]:not([hidden])")].map(({ id }) => id);
  replaceContent(region, ...newRegion.childNodes);
  // Keep the drawn charts and their cards until they are redrawn, so that the layout does not jump.
  for (const chart of charts) {
    if (getElement(chart.id)) getElement(chart.id).replaceWith(chart);
    else Plotly.purge(chart);
  }
  for (const id of cardIds) getElement(id)?.removeAttribute("hidden");
  for (const id of openIds) getElement(id)?.setAttribute("open", "");
  getScrollAreas().forEach((area, index) => area.scrollTo(...(offsets[index] ?? [0, 0])));
}

async function showUpdate(source) {
  for (const newRegion of source.querySelectorAll("[data-region]")) {
    const html = newRegion.innerHTML;
    if (regionSources.get(newRegion.id) !== html)
      replaceRegion(getElement(newRegion.id), newRegion);
    regionSources.set(newRegion.id, html);
  }
  await showPayload(source);
  liveVersion = source.getElementById("live-status").dataset.version;
}

/** Returns whether the page has changed. Throws the server's message if the request fails. */
async function pollServer() {
  const headers = { "If-None-Match": `"${liveVersion}"` };
  const response = await fetch(location.href, { headers, cache: "no-store" }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.status === 304) return false;
  const source = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Error(source.getElementById("error")?.textContent);
  // An update would cancel a click or a drag, so it waits for the next poll.
  if (!isPointerDown) await showUpdate(source);
  return true;
}

function showLiveStatus(text, className) {
  const status = getElement("live-status");
  if (status.textContent !== text) Object.assign(status, { textContent: text, className });
}

async function followUpdates() {
  for (let delayMs = MIN_POLL_MS; ;) {
    await new Promise((resolve) => setTimeout(resolve, delayMs));
    if (document.hidden) continue;
    const startMs = performance.now();
    let hasChanged = false;
    try {
      hasChanged = await pollServer();
      showLiveStatus("Live", "");
    } catch (error) {
      showLiveStatus(`Not updating. ${error.message}`, "failed");
    }
    // A slow store or a large search is polled less often, which bounds the load that a page adds.
    delayMs = Math.max(
      hasChanged ? MIN_POLL_MS : Math.min(1.25 * delayMs, MAX_IDLE_POLL_MS),
      IDLE_TO_BUSY_RATIO * (performance.now() - startMs),
    );
  }
}
