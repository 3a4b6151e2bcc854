// Everything from the cluster enters the page as a text node, never as markup.

const REFRESH_MS = 3000;
const DECISIONS_SHOWN = 50;
const $ = (id) => document.getElementById(id);
const tiles = new Map();
let selected = null;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function table(header, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return rows.length ? element("table", "", row("th", header), ...rows.map((r) => row("td", r))) : "";
}

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });
const cores = (milli) => number(milli / 1000);
const gib = (bytes) => number(bytes / 2 ** 30);

async function get(path) {
  const reply = await fetch(`api/v1/${path}`);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

function showTotals({ policy, totals }) {
  const sum = (part) => Object.values(totals.models).reduce((all, gpus) => all + gpus[part], 0);
  $("summary").textContent = `${number(totals.nodes)} nodes, ${number(sum("total"))} GPUs, policy ${policy}`;
  for (const part of ["allocated", "usable", "stranded"]) $(part).textContent = number(sum(part));
}

function drawTile(button, node) {
  const devices = node.devices.map(([used, usable, stranded], index) => {
    const bar = element("i", stranded ? "wasted" : "");
    bar.style.setProperty("--level", `${(100 * used) / (used + usable + stranded || 1)}%`);
    bar.title = `${node.indexed ? `GPU ${index}: ` : ""}${number(used)} milli used, ${number(usable)} usable, ${number(stranded)} stranded`;
    return bar;
  });
  button.title = [node.name, ...node.models].join("\n");
  button.classList.toggle("troubled", node.problems > 0);
  button.replaceChildren(
    element("span", "name", element("bdi", "", node.name)),
    devices.length ? element("span", "devices", ...devices) : element("span", "devices quiet", "no GPU"),
  );
}

// Tiles are kept and redrawn only when they change, so that focus and scrolling survive a refresh.
function showMap(nodes) {
  const present = new Set(nodes.map((node) => node.name));
  for (const [name, tile] of tiles) {
    if (!present.has(name)) {
      tile.button.remove();
      tiles.delete(name);
    }
  }
  let previous = null;
  for (const node of nodes) {
    if (!tiles.has(node.name)) {
      const button = element("button");
      button.onclick = () => select(node.name);
      previous ? previous.after(button) : $("map").prepend(button);
      tiles.set(node.name, { button });
    }
    const tile = tiles.get(node.name);
    if (JSON.stringify(tile.node) !== JSON.stringify(node)) drawTile(tile.button, node);
    tile.node = node;
    previous = tile.button;
  }
  applyFilter();
}

function applyFilter() {
  const words = $("filter").value.toLowerCase().split(/\s+/);
  let shown = 0;
  for (const { button, node } of tiles.values()) {
    const text = button.title.toLowerCase();
    const wasteful = node.problems > 0 || node.devices.some(([, , stranded]) => stranded);
    button.hidden = !words.every((word) => text.includes(word)) || ($("wasteful").checked && !wasteful);
    shown += !button.hidden;
  }
  $("count").textContent = `${number(shown)} of ${number(tiles.size)} nodes`;
}

function select(name) {
  tiles.get(selected)?.button.setAttribute("aria-pressed", false);
  tiles.get(name).button.setAttribute("aria-pressed", true);
  selected = name;
  showNode().then(() => $("node").scrollIntoView({ block: "nearest" }));
}

async function showNode() {
  const name = selected;
  const parts = await get(`nodes/${encodeURIComponent(name)}`).then(describeNode, (error) => [error.message]);
  if (name === selected) $("node").replaceChildren(element("h2", "", name), ...parts);
}

function describeNode(node) {
  const cpu = `${cores(node.free_cpu_milli)} of ${cores(node.cpu_milli)} CPU`;
  const memory = `${gib(node.free_memory_bytes)} of ${gib(node.memory_bytes)} GiB`;
  const free = (d) => `${d.free_milli} milli${d.memory ? `, ${d.free_memory} memory` : ""}`;
  const state = (d) => d.closed || node.unavailable || (d.stranded_milli ? "stranded" : d.usable_milli ? "usable" : "full");
  return [
    element("p", "quiet", `${cpu} and ${memory} free, CPU ratio ${node.cpu_ratio}${node.cordoned ? ", cordoned" : ""}`),
    ...node.problems.map((problem) => element("p", "problem", `${problem.subject}: ${problem.detail}`)),
    table(["GPU", "Model", "Free", "State"], node.devices.map((d) => [d.picked_by_kubelet ? "any" : d.index, d.model, free(d), state(d)])),
    table(["Zone", "CPU free", "State"], node.zones.map((z) => [z.id, cores(z.free_cpu_milli ?? 0), z.state])),
    table(
      ["Tenant", "GPUs", "Asks for"],
      node.tenants.map((t) => [t.name + (t.held ? " (held)" : ""), t.devices.join(", "), t.shape]),
    ),
  ];
}

function showDecisions(decisions) {
  const entries = decisions.slice(0, DECISIONS_SHOWN).map((decision) => {
    const gpus = decision.devices.length ? `, GPU ${decision.devices.join(", ")}` : "";
    const where = decision.node ? ` on ${decision.node}${gpus}` : "";
    const refusals = decision.node ? [] : decision.refusals.map((r) => `${r.nodes} × ${r.message}`);
    return element(
      "li",
      "",
      element("b", decision.outcome, `${decision.pod} ${decision.outcome}${where}`),
      element("div", "quiet", `${new Date(1000 * decision.time).toLocaleTimeString()}, ${decision.shape}`),
      ...[decision.reason, ...refusals].map((line) => element("div", "", line)),
    );
  });
  const none = element("li", "quiet", "None yet. Only the replica that leads makes decisions.");
  $("decisions").replaceChildren(...(entries.length ? entries : [none]));
}

async function refresh() {
  try {
    const [cluster, decisions] = await Promise.all([get("cluster"), get("decisions")]);
    showTotals(cluster);
    showMap(cluster.nodes);
    showDecisions(decisions);
    if (selected) await showNode();
    $("trouble").hidden = true;
  } catch (error) {
    $("trouble").textContent = `Not up to date: ${error.message}`;
    $("trouble").hidden = false;
  }
  setTimeout(refresh, REFRESH_MS);
}

$("controls").oninput = applyFilter;
refresh();
