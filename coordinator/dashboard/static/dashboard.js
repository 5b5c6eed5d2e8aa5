// Pages work without this file. It keeps them current, and sends uploads with a progress bar.

const REFRESH_MS = 2000;
const PATIENCE_MS = 15000;

const isInUse = (node) => {
  const selection = getSelection();
  return (
    node.contains(document.activeElement) ||
    (!selection.isCollapsed && selection.containsNode(node, true))
  );
};
const kind = (node) => `${node.nodeName}#${node.id ?? ""}`;

// Makes `shown` like `fresh` in place: a node that stays keeps its focus, selection and input.
function morph(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (!isInUse(shown)) shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }

  // Nodes are only added and removed, since one that is moved loses its focus.
  const wanted = [...fresh.childNodes];
  let next = 0;
  for (const child of [...shown.childNodes]) {
    if (!child.id && child.nodeType === Node.TEXT_NODE && kind(wanted[next] ?? {}) !== kind(child)) {
      child.remove();
      continue;
    }
    const found = wanted.findIndex((node, at) => at >= next && kind(node) === kind(child));
    if (found >= 0) {
      child.before(...wanted.slice(next, found));
      morph(child, wanted[found]);
      next = found + 1;
    } else if (!(child.nodeName === "TR" && isInUse(child))) {
      child.remove();
    }
  }
  shown.append(...wanted.slice(next));
}

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    time.title = date.toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
    if (time.dataset.as === "clock") {
      time.textContent = date.toLocaleTimeString([], { timeStyle: "medium" });
    } else if (time.dataset.as === "date") {
      time.textContent = date.toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
    }
  }
}

function keepCurrent(button) {
  let paused = false;
  const show = (state) => {
    button.dataset.state = state;
    button.textContent = state;
  };

  async function refresh() {
    const reply = await fetch(location.href, {
      headers: { accept: "text/html" },
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    if ([401, 403, 404].includes(reply.status)) return location.reload();
    if (!reply.ok) throw new Error(reply.statusText);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (paused) return;
    showLocalTimes(page);
    document.title = page.title;
    morph(document.querySelector("main"), page.querySelector("main"));
    show("Live");
  }

  async function tick() {
    if (!paused && !document.hidden) await refresh().catch(() => paused || show("Offline"));
    setTimeout(tick, REFRESH_MS);
  }

  button.addEventListener("click", () => {
    paused = !paused;
    show(paused ? "Paused" : "Live");
  });
  button.hidden = false;
  setTimeout(tick, REFRESH_MS);
}

function upload(form) {
  const [bar, problem, button] = ["progress", "[role=alert]", "[type=submit]"].map((selector) =>
    form.querySelector(selector),
  );
  const request = new XMLHttpRequest(); // fetch() tells nothing of an upload's progress
  request.open("POST", form.action);
  request.responseType = "json";
  request.upload.onprogress = (event) => (bar.value = event.loaded / event.total);
  request.onloadend = () => {
    bar.hidden = true;
    button.disabled = false;
    if (request.status === 200) return location.assign(request.responseURL);
    problem.textContent =
      request.response?.error?.message ??
      (request.status
        ? `The upload was refused with status ${request.status}.`
        : "The upload broke off. If the file has changed, choose it again.");
  };
  problem.textContent = "";
  bar.hidden = false;
  button.disabled = true;
  request.send(new FormData(form));
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) event.preventDefault();
  if (form.id === "upload-form") {
    event.preventDefault();
    upload(form);
  }
});

showLocalTimes(document);
const live = document.getElementById("live");
if (live) keepCurrent(live);
