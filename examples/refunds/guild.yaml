# Sorts support tickets, and lets a model settle them. A refund over 50 waits for a person.
#
#   export OPENAI_API_KEY=...
#   guildry run examples/refunds/guild.yaml --input-file examples/refunds/tickets.jsonl --data-dir data
#   guildry approvals list --data-dir data          (in another terminal)
#   guildry approvals approve ID --data-dir data
apiVersion: guildry.dev/v1alpha1
kind: Guild
metadata:
  name: refunds
spec:
  description: Answers support tickets, and refunds orders within limits.
  entry: ticket.new
  exit: [ticket.answered]
  guardrail: {max_cost: 0.05, max_tokens_per_call: 500}
  agents:
    - name: triage
      subscribe: [ticket.new]
      publish: [ticket.sorted]
      llm: openai/gpt-4.1-mini
      prompt: "Sort this support ticket: {{ payload.text }}"
      json_unwrap: true
      json_schema:
        type: object
        properties:
          topic: {enum: [refund, delivery, other]}
          urgent: {type: boolean}
        required: [topic, urgent]
        additionalProperties: false

    - name: support
      subscribe: [ticket.sorted]
      publish: [ticket.answered]
      llm: openai/gpt-4.1-mini
      system_prompt: >-
        You work for a shop. Look at the customer's orders first. Refund an order only if it arrived
        damaged or never arrived. End with a short reply to the customer.
      prompt: "A ticket about {{ payload.topic }}: {{ payload.text }}"
      output_field: reply
      tools:
        - function: refund_desk.list_orders
          bind: {customer: payload.customer}    # whatever the ticket says, only this customer's orders
        - function: refund_desk.refund
          bind: {customer: payload.customer}
          approval:
            when: arguments.amount > 50
            timeout_s: 86400
            notify_topic: refund.review

    - name: notify
      subscribe: [refund.review]
      on_failure: continue
      python_script: |
        def handle(payload):
            print(f"A refund needs approval: {payload['arguments']}. Its id is {payload['id']}.")
