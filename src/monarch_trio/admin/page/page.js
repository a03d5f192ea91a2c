// Users' text enters the page only through `h`, as text nodes and attribute values.

const REFRESH_MS = 1000;
const PATIENCE_MS = 10000;
const DENSE_FROM = 129;
const LISTED = 12;
const KINDS = ["host", "proc", "actor"];

const $ = (selector) => document.querySelector(selector);
let status = null;
let members = new Map();
let selected = null;

function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Changes only what differs, so that a refresh keeps the focus, selected text and open details.
function patch(parent, children) {
  children = children.flat(Infinity).filter(Boolean);
  children.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) old.replaceWith(fresh);
    else if (old.nodeType === Node.TEXT_NODE) old.data === fresh.data || (old.data = fresh.data);
    else if (!old.isEqualNode(fresh)) {
      for (const name of old.getAttributeNames()) {
        if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
      patch(old, [...fresh.childNodes]);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function duration(seconds) {
  const units = [["h", 3600], ["min", 60], ["s", 1], ["ms", 1e-3]];
  const [unit, size] = units.find(([, size]) => seconds >= size) ?? ["µs", 1e-6];
  return `${(seconds / size).toFixed(seconds / size < 10 ? 1 : 0)} ${unit}`;
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const faint = (text, tag = "p") => h(tag, { class: "faint" }, text);
const badge = (state, text = state) => h("span", { class: "badge", "data-state": state }, text);
const link = (member) => h("button", { class: "link", "data-id": member.id }, member.label);

function index() {
  members = new Map();
  const add = (member, kind, parent) => {
    members.set(member.id, Object.assign(member, { kind, parent }));
    for (const proc of member.procs ?? []) add(proc, "proc", member);
    for (const actor of member.actors ?? []) add(actor, "actor", member);
  };
  for (const host of status.hosts) add(host, "host");
  for (const controller of status.controllers) add(controller, "proc");
}

// The overview

function summary() {
  const procs = status.hosts.flatMap((host) => host.procs);
  const actors = [...members.values()].filter((member) => member.kind === "actor");
  const totals = [count(status.hosts.length, "host"), count(procs.length, "proc"), count(actors.length, "actor")];
  // A proc counts only if no actor stands for it.
  const states = Map.groupBy([
    ...actors,
    ...procs.filter((proc) => !proc.actors.length),
    ...status.hosts.filter((host) => host.state !== "up"),
  ], (member) => member.state);
  return [
    faint(totals.join(" · "), "span"),
    [...states.keys()].sort().map((state) => badge(state, `${states.get(state).length} ${state}`)),
  ];
}

function cell(member, text) {
  if (!member) return h("button", { class: "cell", disabled: "", title: "not in view" }, text);
  const restarts = member.restarts ? `, ${count(member.restarts, "restart")}` : "";
  const title = `${member.label}: ${member.state}${restarts}`;
  return h("button", {
    class: member.restarts ? "cell restarted" : "cell",
    title,
    "aria-label": title,
    "aria-pressed": String(member.id === selected),
    "data-id": member.id,
    "data-state": member.state,
  }, text);
}

// The last dimension runs across; each row is one point of the others.
function grid(mesh, ranks) {
  const outer = mesh.dimensions.slice(0, -1);
  const width = mesh.dimensions.at(-1)?.[1] ?? 1;
  const height = outer.reduce((product, [, size]) => product * size, 1);
  const byRank = new Map(ranks.map((member) => [member.rank, member]));
  const rows = Array.from({ length: height }, (_, row) => {
    let stride = height;
    const point = outer.map(([label, size]) => `${label}=${Math.floor(row / (stride /= size)) % size}`);
    const cells = Array.from({ length: width }, (_, at) => cell(byRank.get(row * width + at), at));
    return [outer.length > 0 && faint(point.join(" "), "span"), h("div", { class: "row" }, cells)];
  });
  const shape = mesh.dimensions.map(([label, size]) => `${size} ${label}`).join(" × ");
  const kind = mesh.id === ranks[0].id ? "the program itself" : `${mesh.kind} mesh`;
  const about = [kind, mesh.class_name, shape].filter(Boolean).join(" · ");
  return h("section", { id: `mesh-${mesh.id}` },
    h("h2", {}, mesh.name, h("small", {}, about)),
    h("div", { class: width * height < DENSE_FROM ? "rows" : "rows dense" }, rows));
}

function meshes() {
  const ranks = Map.groupBy(members.values(), (member) => member.mesh);
  return KINDS.flatMap((kind) => status.meshes.filter((mesh) => mesh.kind === kind))
    .filter((mesh) => ranks.has(mesh.id))
    .map((mesh) => grid(mesh, ranks.get(mesh.id)));
}

function waitItem(wait) {
  const targets = wait.targets.map((id) => members.get(id));
  const what = wait.endpoint === null ? "room in the queue of" : `${wait.endpoint}() on`;
  return h("li", {},
    wait.seconds !== null && h("small", {}, wait.calls > 1 && `${wait.calls} calls · `, duration(wait.seconds)),
    link(members.get(wait.waiter)), ` waits for ${what} `,
    link(targets[0]), targets.length > 1 && ` and ${targets.length - 1} more`);
}

function waitItems(waits) {
  const longestFirst = waits.toSorted((a, b) => (b.seconds ?? 1e9) - (a.seconds ?? 1e9));
  return [
    longestFirst.slice(0, LISTED).map(waitItem),
    waits.length > LISTED && faint(`and ${waits.length - LISTED} more`, "li"),
  ];
}

function failure({ id, seconds_ago, headline, details }) {
  return h("details", { id: `failure-${id}` },
    h("summary", {}, h("small", {}, `${duration(seconds_ago)} ago`), headline),
    h("pre", {}, details));
}

// One rank

function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value || value === 0);
  return h("dl", {}, known.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}

function procFacts(proc) {
  return facts({
    Host: proc.parent && [link(proc.parent), ` on ${proc.parent.name}`],
    "No answer": proc.stuck_seconds && `for ${duration(proc.stuck_seconds)}; its loop is blocked`,
    "Process id": proc.pid,
    Memory: proc.memory_bytes && `${Math.round(proc.memory_bytes / 2 ** 20).toLocaleString("en")} MiB`,
    CPU: proc.cpu_percent !== null && `${Math.round(proc.cpu_percent)}%`,
    Restarts: proc.restarts,
    Exit: proc.last_exit,
  });
}

function children(title, list) {
  const items = list.map((each) => h("li", {}, link(each), " ", badge(each.state)));
  return [h("h3", {}, title), items.length ? h("ul", {}, items) : faint("None.")];
}

function endpoints(actor) {
  const row = (tag, ...values) => h("tr", {}, values.flat().map((value) => h(tag, {}, value)));
  const rows = actor.endpoints.map((each) => row("td",
    each.name, each.calls.toLocaleString("en"), each.errors,
    [each.median_seconds, each.p99_seconds, each.longest_seconds].map((x) => each.calls ? duration(x) : "–")));
  return rows.length > 0 && [
    h("h3", {}, "Endpoints"),
    h("table", {}, row("th", "Name", "Calls", "Errors", "Median", "99%", "Longest"), rows),
    actor.endpoints.filter((each) => each.last_error)
      .map((each) => h("pre", {}, `Last error of ${each.name}()\n${each.last_error}`)),
  ];
}

const DETAILS = {
  host: (host) => [facts({ Machine: host.name }), children("Procs", host.procs)],
  proc: (proc) => [procFacts(proc), children("Actors", proc.actors)],
  actor: (actor) => [
    facts({
      Running: actor.running.length > 0 && [
        actor.running.slice(0, LISTED).map((each) => h("div", {}, `${each.endpoint}() for ${duration(each.seconds)}`)),
        actor.running.length > LISTED && faint(`and ${actor.running.length - LISTED} more`),
      ],
      Queued: actor.queue_depth !== null && count(actor.queue_depth, "message"),
      Restarts: actor.restarts,
      Proc: link(actor.parent),
    }),
    endpoints(actor),
    h("h3", {}, "Its proc"),
    procFacts(actor.parent),
  ],
};

function details(member) {
  if (!member) return [faint(selected ? "This rank has ended." : "Click a rank to see its details.")];
  const waits = status.waits.filter((wait) => wait.waiter === member.id || wait.targets.includes(member.id));
  return [
    h("h2", {}, member.label, badge(member.state)),
    DETAILS[member.kind](member),
    waits.length > 0 && [h("h3", {}, "Waiting"), h("ul", {}, waitItems(waits))],
  ];
}

function stackList(stacks) {
  const show = (stack, frames) => h("div", {},
    faint(`${stack.kind} ${stack.name}`),
    h("pre", {}, frames.map((frame) => [
      h("div", { title: frame.file }, `${frame.file.split("/").at(-1)}:${frame.line} in ${frame.function}`),
      frame.source && h("div", {}, h("b", {}, `  ${frame.source}`)),
    ])));
  if (!stacks.length) return [faint("This proc has given no stacks: it is stopped or gone.")];
  const own = stacks.map((stack) => [stack, stack.frames.filter((frame) => !frame.internal)])
    .filter(([, frames]) => frames.length);
  return [
    ...own.length ? own.map((each) => show(...each)) : [faint("It is in none of your code.")],
    h("details", {},
      h("summary", {}, `All ${count(stacks.length, "stack")}, with the runtime's frames`),
      stacks.map((stack) => show(stack, stack.frames))),
  ];
}

// Life

function render() {
  const member = members.get(selected);
  patch($("#summary"), summary());
  patch($("#meshes"), meshes());
  patch($("#waits"), status.waits.length ? waitItems(status.waits) : [faint("No call is waiting.", "li")]);
  patch($("#failures"), status.failures.length ? status.failures.map(failure) : [faint("None.")]);
  patch($("#details"), details(member));
  $("#fetch-stacks").hidden = !member || member.kind === "host";
  $("#telemetry").hidden = !status.telemetry_url;
  $("#telemetry").href = status.telemetry_url ?? "";
}

async function get(route) {
  const response = await fetch(route, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

async function refresh() {
  try {
    if (document.hidden && status) return;
    status = await (await get("status.json")).json();
    $("#offline").hidden = true;
  } catch {
    $("#offline").textContent = "The controller does not answer: it has ended, or its loop is blocked. This is the last that it said.";
    $("#offline").hidden = false;
    return;
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
  index();
  render();
}

document.addEventListener("click", ({ target }) => {
  if (!target.dataset.id) return;
  selected = target.dataset.id;
  $("#stacks").replaceChildren();
  render();
});

$("#fetch-stacks").addEventListener("click", async () => {
  const member = members.get(selected);
  const proc = member.kind === "actor" ? member.parent : member;
  $("#stacks").replaceChildren(faint("Asking…"));
  const shown = await get(`stacks.json?proc=${encodeURIComponent(proc.id)}`)
    .then((response) => response.json())
    .then(stackList, (error) => [faint(error.message)]);
  if (selected === member.id) $("#stacks").replaceChildren(...shown);
});

$("#diagnose").addEventListener("click", async () => {
  $("#diagnosis pre").textContent = "Asking every rank…";
  $("#diagnosis").showModal();
  $("#diagnosis pre").textContent = await get("stacks.txt")
    .then((response) => response.text(), (error) => error.message);
});

refresh();
