// The inbox of tool calls and questions that wait for a person.

import { parse, path, post, session } from "./api.js";
import { action, badge, block, facts, field, h, heading, notify, runLink, time } from "./dom.js";
import { pagedList } from "./paging.js";

function controls(approval, refresh) {
  const reason = h("input", {
    "aria-label": "Reason for rejecting",
    placeholder: "Reason, if you reject it",
  });
  const decide = (verb, done, body) => async () => {
    await post(path`approvals/${approval.id}/${verb}`, body?.());
    notify(done);
    document.querySelector("main").focus({ preventScroll: true });
    await refresh();
  };
  const approve = action(
    "Approve",
    decide("approve", "Approved."),
    approval.kind === "human" ? "" : "primary",
  );
  const reject = action(
    "Reject",
    decide("reject", "Rejected.", () => ({ reason: reason.value })),
    "danger",
  );
  if (approval.kind !== "human") return h(".row", {}, approve, reject, reason);

  const answer = h("textarea", { rows: 3 });
  function value() {
    if (!answer.value.trim()) throw new Error("Write an answer first.");
    try {
      return { value: approval.json_schema ? parse(answer.value) : answer.value };
    } catch (error) {
      throw new Error(`The answer is not JSON: ${error.message}`);
    }
  }
  const send = action("Send answer", decide("answer", "Answered.", value), "primary");
  return [
    field(approval.json_schema ? "Answer, as JSON" : "Answer", answer),
    h(".row", {}, send, !approval.json_schema && approve, reject, reason),
  ];
}

export function approvalCard(approval, refresh) {
  const isTool = approval.kind !== "human";
  const title = isTool
    ? [`${approval.agent} wants to call `, h("code", {}, approval.tool)]
    : `${approval.agent} has a question`;
  return h(
    "section.card.stack",
    {},
    h(".row", {}, h("h2", {}, title), badge("waiting", "warn")),
    facts({
      Run: session.may("read") ? runLink(approval.root_run_id) : h("code", {}, approval.root_run_id),
      Asked: time(approval.requested_at),
      Lapses: time(approval.expires_at),
    }),
    h(
      ".columns",
      {},
      isTool
        ? block("Arguments", approval.arguments)
        : [
            block("Question", approval.question || null),
            block("Payload", approval.payload),
            block("Schema of the answer", approval.json_schema),
          ],
    ),
    session.may("approve")
      ? controls(approval, refresh)
      : h("p.faint", {}, "Deciding needs a token with the scope approve."),
  );
}

export async function approvalsScreen({ signal }) {
  const list = h(".stack");
  const pages = await pagedList(signal, {
    route: "approvals?limit=20",
    frame: list,
    into: list,
    keyOf: (approval) => approval.id,
    draw: approvalCard,
    whenEmpty: "Nothing is waiting for a person.",
  });
  return [heading("Approvals"), pages];
}
