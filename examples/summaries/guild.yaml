# Splits a document into chunks, summarises them side by side, and merges the summaries.
#
#   export OPENAI_API_KEY=...
#   guildry run examples/summaries/guild.yaml --input-file examples/summaries/documents.jsonl
apiVersion: guildry.dev/v1alpha1
kind: Guild
metadata:
  name: summaries
spec:
  description: Summarises documents of any length, under a rate limit and a cost cap.
  entry: document.new
  exit: [document.summarised]
  providers:
    openai:
      rate_limit: {requests_per_minute: 300, tokens_per_minute: 200000}
  guardrail: {max_cost: 0.10, max_tokens_per_call: 300}    # for each document
  budget: {max_cost: 5, period: day}                       # for all of them
  agents:
    - name: split
      subscribe: [document.new]
      publish: [chunk.new]
      preserve_input: false
      for_each: chunks
      python_script: |
        import textwrap

        def handle(payload):
            size, chunks = int(payload.get("chunk_chars", 6000)), []
            for paragraph in payload["text"].split("\n\n"):
                for piece in textwrap.wrap(paragraph, size):
                    if chunks and len(chunks[-1]) + len(piece) + 2 <= size:
                        chunks[-1] += "\n\n" + piece
                    else:
                        chunks.append(piece)
            if not chunks:
                raise ValueError("the document has no text")
            return {"chunks": [{"text": chunk} for chunk in chunks]}

    - name: summarise
      subscribe: [chunk.new]
      publish: [chunk.summarised]
      replicas_max: 4
      llm: openai/gpt-4.1-mini
      prompt: |
        Summarise this part of a document in two sentences. Keep its figures.

        {{ payload.text }}
      output_field: summary
      preserve_input: false

    - name: merge
      subscribe: [chunk.summarised]
      publish: [document.summarised]
      aggregate: {gather: split}
      llm: openai/gpt-4.1-mini
      prompt: |
        These summarise the parts of one document, in order. Merge them into one paragraph.
        {% for part in payload._items %}
        - {{ part.summary }}
        {%- endfor %}
      output_field: summary
      preserve_input: false
