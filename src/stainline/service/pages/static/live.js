// Keeps a page current, reports a lost connection, and posts the forms that have `data-body`.
const POLL_INTERVAL_MS = 3000;
const REQUEST_TIMEOUT_MS = 10_000;
const OUTCOME_DURATION_MS = 8000;

const connection = document.getElementById("connection");
const outcome = document.getElementById("outcome");
const notice = document.getElementById("notice");
let lastUpdate = new Date();
let lastHtml, pollTimer, outcomeTimer;
let requestCount = 0;

function sendRequest(url, options) {
  // Unlike the document's base URL, `location.href` has no password, which `fetch` would reject.
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  return fetch(new URL(url, location.href), { ...options, signal });
}

function updateMain(html) {
  const focused = document.activeElement;
  const section = focused.closest("section, main");
  const next = new DOMParser().parseFromString(html.replace(/<style>.*?<\/style>/gs, ""), "text/html");
  const beforeAttributeUpdated = (name) => !["value", "open", "tabindex"].includes(name);
  Idiomorph.morph(document.querySelector("main"), next.querySelector("main"), {
    callbacks: { beforeAttributeUpdated },
  });
  if (section && document.activeElement !== focused) {
    const target = focused.isConnected ? focused : section;
    if (target === section) section.tabIndex = -1;
    target.focus({ preventScroll: true });
  }
}

async function refreshPage() {
  clearTimeout(pollTimer);
  const requestIndex = ++requestCount;
  try {
    const url = notice?.dataset.url ?? location.href;
    const response = await sendRequest(url, { headers: { Accept: "text/html" } });
    const html = await response.text();
    if (requestIndex !== requestCount) return;
    // A case is removed with its last slide, and its page then becomes the error page.
    if (!response.ok && (notice || response.status !== 404)) throw new Error(response.statusText);
    if (html !== lastHtml) {
      if (notice) notice.innerHTML = html;
      else updateMain(html);
    }
    [lastHtml, lastUpdate, connection.hidden] = [html, new Date(), true];
  } catch {
    if (requestIndex !== requestCount) return;
    if (connection.hidden) connection.querySelector("span").textContent = lastUpdate.toLocaleString();
    connection.hidden = false;
  }
  pollTimer = setTimeout(refreshPage, POLL_INTERVAL_MS);
}

async function postForm(form) {
  const body = JSON.parse(form.dataset.body);
  for (const input of form.querySelectorAll("[type=number]")) body[input.name] = input.valueAsNumber;
  const headers = { "Content-Type": "application/json" };
  const response = await sendRequest(form.getAttribute("action"), {
    method: "POST",
    headers,
    body: JSON.stringify(body),
  }).catch(() => null);
  if (response?.ok) return "";
  const detail = (await response?.json().catch(() => null))?.detail;
  return typeof detail === "string" ? detail : "Stainline did not confirm it; try again";
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.body) return;
  event.preventDefault();
  if (form.isPosting) return;
  form.isPosting = true;
  const { name, outcome: success } = form.dataset;
  const error = await postForm(form);
  clearTimeout(outcomeTimer);
  outcome.textContent = error ? `${name} was not ${success}: ${error}.` : `${name} is ${success}.`;
  outcome.className = error ? "error" : "";
  if (!error) outcomeTimer = setTimeout(() => (outcome.textContent = ""), OUTCOME_DURATION_MS);
  await refreshPage();
  form.isPosting = false;
});

// A report that was saved or mailed has another address, and no service to ask.
if (!notice || location.pathname.endsWith(`/${notice.dataset.pagePath}`)) {
  pollTimer = setTimeout(refreshPage, POLL_INTERVAL_MS);
  document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
  addEventListener("pageshow", (event) => event.persisted && refreshPage());
}
