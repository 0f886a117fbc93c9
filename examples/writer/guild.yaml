# A writer drafts and a critic reviews, until the critic is content or three drafts have been read.
# Both remember the run's earlier rounds, so a revision's prompt holds only the criticism.
#
#   export OPENAI_API_KEY=...
#   guildry run examples/writer/guild.yaml --input '{"brief": "Announce our new CSV export in 60 words."}'
apiVersion: guildry.dev/v1alpha1
kind: Guild
metadata:
  name: writer
spec:
  description: Writes a short text and revises it until a critic approves.
  entry: draft.wanted
  exit: [draft.final]
  guardrail: {max_tokens: 30000, max_tokens_per_call: 800}
  agents:
    - name: writer
      subscribe: [draft.wanted]
      publish: [draft.written]
      llm: openai/gpt-4.1-mini
      system_prompt: You write plain, concrete prose. Answer with the text alone.
      prompt: >-
        {% if payload.criticism %}Revise your draft: {{ payload.criticism }}{% else %}{{ payload.brief }}{% endif %}
      output_field: draft
      memory: {max_messages: 6}
      state_key: run_id
      state_ttl_s: 86400
      guardrail:
        max_cycles: 3
        on_max_cycles: {publish: draft.final}    # the last draft goes out, with approved: false

    - name: critic
      subscribe: [draft.written]
      llm: openai/gpt-4.1-mini
      system_prompt: "You review drafts for this brief, and check that your earlier points were met: {{ payload.brief }}"
      json_schema:
        type: object
        properties:
          approved: {type: boolean}
          criticism: {type: string, minLength: 1}
        required: [approved, criticism]
        additionalProperties: false
      memory: {max_messages: 6}
      state_key: run_id
      state_ttl_s: 86400
      python_script: |
        from guildry import Event

        async def handle(payload, ctx):
            review = (await ctx.llm.complete(payload["draft"])).data
            ctx.publish(Event("draft.final" if review["approved"] else "draft.wanted", payload | review))
