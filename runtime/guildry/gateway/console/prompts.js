// An agent's prompt, rendered against a past message. No model is called and nothing is saved.

import { api, parse, path, post, session } from "./api.js";
import { block, empty, field, form, h, heading, oneLine, options, pretty, show } from "./dom.js";

export async function promptsScreen({ id }) {
  const agents = (await api("guild")).agents.filter((agent) => agent.prompt || agent.system_prompt);
  const title = heading("Prompts", h("p.faint", {}, "A preview calls no model and saves nothing."));
  if (!agents.length) return [title, empty("No agent of this guild has a prompt.")];
  const agent = agents.find((each) => each.id === id) ?? agents[0];
  const inputs = (await api(path`agents/${agent.id}/inputs`)).items;

  const chooser = h(
    "select",
    { onchange: () => (location.hash = path`#/prompts/${chooser.value}`) },
    options(agents.map((each) => [each.id, each.name])),
  );
  chooser.value = agent.id;
  const described = inputs.map((each, index) => [
    index,
    `${each.topic}  ${oneLine(each.payload).slice(0, 70)}`,
  ]);
  const past = h(
    "select",
    { disabled: !inputs.length },
    options(inputs.length ? described : [["", "This agent has had no message yet"]]),
  );
  const payload = h("textarea", { rows: 8, spellcheck: "false" });
  const template = h(
    "textarea",
    { rows: 8, spellcheck: "false", readonly: !session.may("admin") },
    agent.prompt,
  );
  const rendered = h(
    ".card.stack",
    { "aria-live": "polite" },
    h("p.faint", {}, "Write a payload, then choose Preview."),
  );
  const unedited = template.value;

  async function preview() {
    const input = inputs[past.value];
    try {
      const body = { position: input?.position };
      if (payload.value !== pretty(input?.payload)) body.payload = parse(payload.value);
      if (template.value !== unedited) body.prompt = template.value;
      const texts = await post(path`agents/${agent.id}/preview`, body);
      show(rendered, block("System prompt", texts.system_prompt), block("Prompt", texts.prompt));
    } catch (error) {
      show(
        rendered,
        h("p.problem", {}, error instanceof SyntaxError && "The payload is not JSON: ", error.message),
      );
    }
  }
  async function usePast() {
    payload.value = pretty(inputs[past.value]?.payload ?? {});
    if (inputs.length) await preview();
  }
  past.addEventListener("change", usePast);
  await usePast();

  const fields = [
    field("Agent", chooser),
    field("Past message", past),
    field("Payload", payload),
    field("Template", template),
  ];
  return [title, h(".columns", {}, h(".card", {}, form("Preview", preview, fields)), rendered)];
}
