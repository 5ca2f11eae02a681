"""Programs for `rehit run`. None of them knows of rehit."""

# The standard library starts sooner than an SDK.
ASK = """
import json, os, sys, urllib.error, urllib.request

def post(path, body):
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + path, json.dumps(body).encode(), headers)
    try:
        return json.load(urllib.request.urlopen(request))
    except urllib.error.HTTPError as error:
        return json.load(error)

def ask(text, **fields):
    messages = [{"role": "user", "content": text}]
    reply = post("/chat/completions", {"model": "gpt-4o", "messages": messages, **fields})
    print(reply["choices"][0]["message"]["content"] if "choices" in reply else reply["error"]["message"])
"""

APPLICATION = """
import openai
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.prebuilt import create_react_agent

@tool
def weather(city: str) -> str:
    '''The weather in a city.'''
    return f"Rain in {city}"

agent = create_react_agent(ChatOpenAI(model="m"), [weather])
print([message.content for message in agent.invoke({"messages": [("user", "Weather?")]})["messages"]])

client = openai.OpenAI()
create = client.chat.completions.create
question = [{"role": "user", "content": "Tell me a story.\\nMake it \\"très\\" short."}]
print([chunk.model_dump() for chunk in create(model="m", messages=question, stream=True)])
print([row.embedding for row in client.embeddings.create(model="e", input=["A", "B", "C"]).data])
for _ in range(5):
    print(create(model="m", messages=question, temperature=1).choices[0].message.content)
print(client.models.list().model_dump())
"""
