// The panel about one node or one waiting pod.

import { address, nodeLink, podLink } from "./address.js";
import { clock, count, duration, element, number, table } from "./dom.js";
import { wasted } from "./map.js";

const cores = (milli) => number(milli / 1000);
const gib = (bytes) => number(bytes / 2 ** 30);
const line = (className, ...text) => element("p", className, ...text);
const long = (text) => element("span", "long", text);

export function heading(name) {
  return [element("a", { class: "close", href: address({ node: "", pod: "" }) }, "Close"), element("h2", "", name)];
}

export function describeNode(node, reservations) {
  const cpu = `${cores(node.free_cpu_milli)} of ${cores(node.cpu_milli)} CPU`;
  const memory = `${gib(node.free_memory_bytes)} of ${gib(node.memory_bytes)} GiB`;
  const ratio = node.cpu_ratio === 1 ? "" : ` CPU ratio ${node.cpu_ratio}.`;
  const state = (d) => d.closed || node.unavailable || (d.stranded_milli ? "stranded" : d.usable_milli ? "usable" : "allocated");
  const model = (d) => long([d.model || "unknown", ...d.kinds].join(", "));
  const units = (one) => `${one.free} of ${one.units}${one.sharing ? ` replicas, on ${count(one.cards, "card")}` : ""}`;
  return [
    line("quiet", `Pool ${node.pool}. ${cpu} and ${memory} free.${ratio}${node.unavailable ? ` It is ${node.unavailable}.` : ""}`),
    wasted(node.waste) && line("", wasted(node.waste), !node.problems.length && `: ${node.waste.why}`, "."),
    ...reservations.filter((r) => r.node === node.name).map((r) => line("", "Reserved for ", podLink(r.pod), ".")),
    ...node.problems.map((problem) => line("problem", `${problem.subject}: ${problem.detail}`)),
    table(["Resource", "Free"], node.counted.map((one) => [long(one.resource), units(one)])),
    table(["GPU", "Model", "Free", "State"], node.devices.map((d) => [d.picked_by_kubelet ? "any" : d.index, model(d), free(d), state(d)])),
    table(["Zone", "CPU free", "State"], node.zones.map((z) => [z.id, cores(z.free_cpu_milli ?? 0), z.state])),
    table(
      ["Tenant", "GPUs", "Asks for"],
      node.tenants.map((t) => [long(t.name + (t.held ? " (held)" : "")), t.devices.join(", "), t.shape]),
    ),
  ];
}

// A device whose tenants ask only for memory has all of its compute left, and yet is not free.
function free(device) {
  const idle = number((device.size_milli - device.allocated_milli) / 1000);
  const memory = `${number(device.free_memory)} of ${number(device.memory)} ${device.memory_unit}`;
  return device.memory && !device.picked_by_kubelet ? `${idle} GPU, ${memory}` : `${idle} GPU`;
}

export function describePod(name, pod, advice) {
  if (!pod) return [line("", "It is not waiting now.")];
  const facts = [
    line("quiet", `It asks for ${pod.shape}, and has waited ${duration(pod.waited_seconds)} for ${pod.scheduler || "default-scheduler"}.`),
    line("", pod.reason),
  ];
  if (advice?.state !== "done") {
    const busy = advice?.state === "busy";
    return [...facts, line("quiet", busy ? "Waiting for its turn: one pod is explained at a time." : "Running explain and defrag…")];
  }
  const commands = element("pre", "", `snugfit explain ${name}\nsnugfit defrag --for ${name}`);
  return [
    ...facts,
    ...(advice.error ? [line("problem", `No full answer here: ${advice.error}. Try:`), commands] : []),
    ...(advice.plan ? describePlan(name, advice.plan) : []),
    ...(advice.explain ? [element("h3", "", "What explain says"), ...advice.explain.trim().split("\n\n").map(paragraph)] : []),
    line("quiet", `As of ${clock(1000 * advice.time)}. `, element("button", { id: "again" }, "Ask again")),
  ];
}

// A table is told by the gaps between its columns.
const paragraph = (text) => element(text.includes("  ") ? "pre" : "p", "", text);

function describePlan(name, { moves, for: wanted, max_moves, staying }) {
  const title = element("h3", "", "Moves that would help");
  if (!wanted.node) {
    return [
      title,
      line("", `No plan of up to ${max_moves} moves ${wanted.exhaustive ? "lets it fit" : "was found before the search reached its limit"}.`),
      table(["Stay put", "Such as", "Because"], staying.map((s) => [s.pods, long(s.example), s.why])),
    ];
  }
  return [
    title,
    table(["Move", "From", "To"], moves.map((move) => [long(move.pod), nodeLink(move.from), nodeLink(move.to)])),
    line("", moves.length ? "It then fits on " : "None is needed: it fits on ", nodeLink(wanted.node), "."),
    wanted.not_evaluated.length > 0 && line("problem", `Not evaluated: ${wanted.not_evaluated.join(", ")}.`),
    moves.length > 0 && line("", "To make them: ", element("code", "", `snugfit defrag --for ${name} --apply`)),
  ];
}
