"""An evaluation with five independent samples for each question.

    python examples/evaluation.py --model MODEL

It uses OPENAI_API_KEY and OPENAI_BASE_URL. A rerun gets the same five answers without a call, and
`--samples 7` then pays for two more.
"""

import argparse
import asyncio

import openai

import rehit

QUESTIONS = {
    "What is 17 times 23?": "391",
    "Which planet is nearest to the Sun?": "Mercury",
    "How many sides has a hexagon? Answer in digits.": "6",
}


async def sample(client, model, question, number):
    reply = await client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        extra_headers={"Rehit-Sample": str(number)},
    )
    return reply.choices[0].message.content or ""


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--samples", type=int, default=5)
    args = parser.parse_args()

    with rehit.Cache(ttl="30d") as cache:
        async with cache.wrap(openai.AsyncOpenAI(), tags=["evaluation"]) as client:
            for question, expected in QUESTIONS.items():
                numbers = range(1, args.samples + 1)
                answers = await asyncio.gather(*(sample(client, args.model, question, n) for n in numbers))
                right = sum(expected.lower() in answer.lower() for answer in answers)
                print(f"{right} of {len(answers)} right, {len(set(answers))} distinct: {question}")


if __name__ == "__main__":
    asyncio.run(main())
