# Recorded by rehit. Only `replay` is served; delete this file to record the call again.
rehit_cassette: 1
request:
  route: POST openai /chat/completions
  sample: 2
  fields:
    model: gpt-4o
    temperature: 1.0
  prompt:
  - user: Pick a number
answer: answer 3
replay:
  body: '{"id": "chat-1", "object": "chat.completion", "created": 1, "model": "gpt-4o", "choices": [{"index": 0, "message": {"role": "assistant", "content": "answer 3"}, "finish_reason": "stop"}], "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}}'
  form: json
  content_type: application/json
