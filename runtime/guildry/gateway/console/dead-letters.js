// Messages that an agent gave up on.

import { api, path, post, session } from "./api.js";
import { action, block, entry, errorText, facts, h, heading, notify, runLink, time } from "./dom.js";
import { pagedList } from "./paging.js";

export async function deadLetterDetails(id, refresh) {
  const route = path`dead-letters/${id}`;
  const letter = await api(route);
  async function replay() {
    await post(`${route}/replay`);
    notify("The message is queued again.");
    await refresh();
  }
  async function purge() {
    if (!confirm("Delete this dead letter? Its message can't be replayed afterwards.")) return;
    await api(route, { method: "DELETE" });
    notify("The dead letter is deleted.");
    await refresh();
  }
  return [
    facts({ Run: runLink(letter.run_id), Topic: h("code", {}, letter.topic), Tries: letter.tries }),
    h(
      ".columns",
      {},
      block("Payload", letter.payload),
      block("Traceback", letter.traceback ?? errorText(letter.error), "from-end"),
    ),
    session.may("admin") &&
      h(".row", {}, action("Replay", replay, "primary"), action("Delete", purge, "danger")),
  ];
}

export async function deadLettersScreen({ query, signal }) {
  const agent = query.get("agent");
  const list = h("ol.entries.card.flush");
  const pages = await pagedList(signal, {
    route: agent ? path`dead-letters?agent=${agent}` : "dead-letters?",
    frame: list,
    into: list,
    keyOf: (letter) => letter.id,
    draw: (letter, refresh) =>
      entry(
        [
          h("span.who.clip", {}, letter.agent),
          h("span.gist.clip", {}, errorText(letter.error)),
          h("span.spent", {}, time(letter.since)),
        ],
        () => deadLetterDetails(letter.id, refresh),
      ),
    whenEmpty: "There are no dead letters. A message lands here when its agent's last try has failed.",
  });
  return [
    heading(
      agent ? `Dead letters of ${agent}` : "Dead letters",
      agent && h("a", { href: "#/dead-letters" }, "Show all"),
    ),
    pages,
  ];
}
