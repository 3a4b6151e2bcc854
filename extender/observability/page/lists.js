// The waiting pods, gangs, reservations and recent decisions.

import { length, moreButton, nodeLink, podLink } from "./address.js";
import { $, clock, count, duration, element, matcher, number, show, table } from "./dom.js";

const FIRST_PODS = 100;
const DECISIONS_SHOWN = 50;

export function showWaiting({ pods, gangs, gang_count, reservations }) {
  const matches = matcher($("search").value);
  const found = pods.filter((p) => matches(p.pod, p.gang, p.shape, p.reason));
  const most = length("waiting", FIRST_PODS);
  const entries = found.slice(0, most).map((p) =>
    element(
      "li",
      { "data-key": p.pod },
      podLink(p.pod),
      element("span", "quiet", ` ${p.shape}; waited ${duration(p.waited_seconds)}`),
      element("div", "", p.gang && `Gang ${p.gang}: `, p.reason),
    ),
  );
  const more = moreButton("waiting", most, found.length);
  show($("waiting"), ...entries, more && element("li", "", more));
  $("waiting-count").textContent = pods.length
    ? `${number(found.length)} of ${count(pods.length, "pod")}, oldest first`
    : "No pod is waiting.";

  const long = (text) => element("span", "long", text);
  const rows = gangs.map((g) => [long(g.gang), `${g.state}, ${g.bound} of ${g.size} bound`, duration(g.waited_seconds), g.detail]);
  show(
    $("gangs"),
    table(["Gang", "State", "Waited", "Detail"], rows),
    gang_count > gangs.length && element("p", "quiet", `${number(gang_count - gangs.length)} more wait. snugfit status --all lists them.`),
  );
  const kept = reservations.map((r) => [nodeLink(r.node), podLink(r.pod), duration(r.waited_seconds)]);
  show($("reservations"), table(["Reserved node", "For", "Waited"], kept));
}

export function showDecisions(decisions) {
  const standing = decisions.filter((decision) => decision.outcome === "bound" || decision.still_waiting);
  const entries = standing.slice(0, DECISIONS_SHOWN).map((decision) => {
    const gpus = decision.devices.length > 0 && `, GPU ${decision.devices.join(", ")}`;
    const where = decision.node ? [" on ", nodeLink(decision.node), gpus] : [];
    const refusals = decision.node ? [] : decision.refusals.map((r) => `${r.nodes} × ${r.message}`);
    return element(
      "li",
      { "data-key": decision.pod },
      element("b", decision.outcome, decision.still_waiting ? podLink(decision.pod) : decision.pod, ` ${decision.outcome}`),
      ...where,
      element("div", "quiet", `${clock(1000 * decision.time)}, ${decision.shape}`),
      ...[decision.reason, ...refusals].map((line) => element("div", "", line)),
    );
  });
  const none = element("li", "quiet", "None. Only the replica that leads makes decisions.");
  show($("decisions"), ...(entries.length ? entries : [none]));
}
