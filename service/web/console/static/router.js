// Shows the page that the URL's fragment names, with its loading and error states.
//
// A page is a module with `fetchPage(parameters)` and `renderPage(data, content)`. It may also have
// `renderControls(parameters)`, for the controls that stay usable after an error.

import { formatQuery, requestJson } from "./api.js";
import { getElement } from "./dom.js";

export const service = { isDemo: undefined };

let pages;
let loadCount = 0;

export const formatRoute = (name, parameters = {}) =>
  `#/${name}?${formatQuery(parameters)}`.replace(/\?$/, "");

/** Returns the current page's name and parameters. An unknown name selects the first page. */
export function readRoute() {
  const [, name, query] = /^#\/(\w+)\??(.*)/.exec(location.hash) ?? [];
  return {
    name: Object.hasOwn(pages, name) ? name : Object.keys(pages)[0],
    parameters: Object.fromEntries(new URLSearchParams(query)),
  };
}

/** Merges `changes` into the current parameters, and loads the page. */
export function navigate(changes) {
  const { name, parameters } = readRoute();
  const route = formatRoute(name, { ...parameters, ...changes });
  if (route !== location.hash) history.pushState(null, "", route);
  return loadPage();
}

/** Records the parameters that a page has resolved, so that its URL shows the same to anyone. */
export function replaceParameters(parameters) {
  const { name } = readRoute();
  history.replaceState(null, "", formatRoute(name, parameters));
  getElement(`${name}-link`).href = location.hash;
}

/** Fetches and renders the current page. After an error, nothing of an earlier load stays visible. */
export async function loadPage({ isBackground = false } = {}) {
  const loadNumber = ++loadCount;
  const { name, parameters } = readRoute();
  const content = getElement(`${name}-page`).querySelector(".content");
  const hadFocus = isControlFocused();
  if (!isBackground) setStatus({ isBusy: true });
  showPage(name);
  try {
    pages[name].renderControls?.(parameters);
    service.isDemo ??= (await requestJson("healthz")).demo;
    getElement("demo").hidden = !service.isDemo;
    const data = await pages[name].fetchPage(parameters);
    if (loadNumber !== loadCount) return;
    const focusedId = document.activeElement.id;
    content.hidden = false;
    pages[name].renderPage(data, content);
    getElement(focusedId)?.focus({ preventScroll: true });
    setStatus({});
    // The focused control may be gone, as "First page" is on the first page.
    if (hadFocus && !isControlFocused()) content.focus({ preventScroll: true });
  } catch (error) {
    if (loadNumber !== loadCount) return;
    content.hidden = true;
    setStatus({ error });
  }
}

/** Sends a change to the service, and loads the page again. A rejected change leaves the page as it is. */
export async function submitChange(path, body, method) {
  setStatus({ isBusy: true });
  try {
    await requestJson(path, body, method);
  } catch (error) {
    setStatus({ error });
    getElement("error-banner").scrollIntoView({ block: "nearest" });
    return;
  }
  await loadPage();
}

export function startRouter(pagesByName) {
  pages = pagesByName;
  window.onhashchange = getElement("retry").onclick = () => loadPage();
  loadPage();
}

function isControlFocused() {
  return document.activeElement !== document.body && document.activeElement.checkVisibility();
}

function showPage(currentName) {
  for (const name of Object.keys(pages)) {
    const page = getElement(`${name}-page`);
    page.hidden = name !== currentName;
    page.querySelector(".content").hidden ||= page.hidden;
    getElement(`${name}-link`).ariaCurrent = page.hidden ? null : "page";
  }
  document.title = `${getElement(`${currentName}-link`).textContent} · explorank`;
}

function setStatus({ isBusy = false, error }) {
  document.querySelector("main").ariaBusy = String(isBusy);
  getElement("loading").hidden = !isBusy;
  getElement("error-banner").hidden = !error;
  getElement("error").textContent = error?.message ?? "";
}
