# Recorded by rehit. Only `replay` is served; delete this file to record the call again.
rehit_cassette: 1
request:
  route: POST openai /embeddings
  fields:
    model: m
    input:
    - A
    - B
replay:
  body: '{"object": "list", "data": [{"object": "embedding", "index": 0, "embedding": [0.2421875, 0.3671875, 0.97265625, 0.54296875, 0.98828125, 0.05078125, 0.5859375, 0.5390625]}, {"object": "embedding", "index": 1, "embedding": [0.38671875, 0.65234375, 0.734375, 0.06640625, 0.109375, 0.3046875, 0.375, 0.1640625]}], "model": "m", "usage": {"prompt_tokens": 6, "total_tokens": 6}}'
  form: float
  content_type: application/json
