"""A project's own code. It knows nothing of rehit, and makes its client when it is imported."""

import openai

client = openai.OpenAI()


def summarise(text: str) -> str:
    messages = [
        {"role": "system", "content": "Summarise in one sentence."},
        {"role": "user", "content": text},
    ]
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
