"""An ordinary script that knows nothing of rehit. Run it twice with `rehit run -- python examples/ask.py`."""

import openai

client = openai.OpenAI()
for _ in range(3):
    messages = [{"role": "user", "content": "Suggest a name for a bakery."}]
    print(client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content)
