// The guild's state, and its agents'.

import { api, keepFresh, path } from "./api.js";
import { block, entry, h, heading, oneLine, options, showKeyed } from "./dom.js";
import { pagedList } from "./paging.js";

export async function stateScreen({ query, signal }) {
  const [agentId, keyText] = [query.get("agent") ?? "", query.get("key") ?? ""];
  const { agents } = await api("guild");
  const agent = h(
    "select",
    { "aria-label": "Agent" },
    options([["", "Every agent"], ...agents.map((each) => [each.id, each.name])]),
  );
  agent.value = agentId;
  const key = h("input", {
    type: "search",
    "aria-label": "State key",
    placeholder: "Its exact key",
    value: keyText,
  });
  function onsubmit(event) {
    event.preventDefault();
    location.hash = path`#/state?agent=${agent.value}&key=${agent.value && key.value}`;
  }
  const title = heading("State", h("form.row.push", { onsubmit }, agent, key, h("button", {}, "Show")));

  const single = h(".stack");
  await keepFresh(signal, async () => {
    const found = await api(keyText ? path`state?agent=${agentId}&key=${keyText}` : "state");
    const shown = keyText || (!agentId && Object.keys(found.state).length) ? [found] : [];
    showKeyed(
      single,
      shown,
      () => "",
      ({ state }) => h(".card", {}, block(keyText || "The guild's own", state)),
    );
  });
  if (keyText) return [title, single];

  const list = h("ol.entries.card.flush");
  const pages = await pagedList(signal, {
    route: agentId ? path`states?agent=${agentId}` : "states?",
    frame: list,
    into: list,
    keyOf: (each) => JSON.stringify([each.agent, each.key]),
    draw: (each) =>
      entry(
        [
          h("span.who.clip", {}, each.agent),
          h("span.gist.clip", {}, each.key != null && h("code", {}, each.key), oneLine(each.state)),
        ],
        () => block("State", each.state),
      ),
    whenEmpty: agentId ? "This agent has stored no state." : "No agent has stored any state.",
  });
  return [title, single, pages];
}
