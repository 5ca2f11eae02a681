"""A chatbot over a folder of documents, with its embeddings, searches and answers cached.

    python examples/rag_chatbot.py docs --model MODEL --embedding-model MODEL

It reads one question a line, and uses OPENAI_API_KEY and OPENAI_BASE_URL. Run it again after an edit:
only the changed chunks are embedded, and no search of the old documents is reused.
"""

import argparse
import sys

import numpy as np
import openai

import rehit


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--model", required=True)
    parser.add_argument("--embedding-model", required=True)
    args = parser.parse_args()

    cache = rehit.Cache()
    plain_client = openai.OpenAI()
    client = cache.wrap(plain_client, tags=["rag"])

    def embed_texts(texts):
        rows = plain_client.embeddings.create(model=args.embedding_model, input=texts).data
        return np.array([row.embedding for row in sorted(rows, key=lambda row: row.index)], np.float32)

    embed = cache.embedder(embed_texts, model=args.embedding_model, tags=["rag"])
    corpus = embed.sync(args.folder, ["*.md", "*.txt"])
    if not corpus.chunks:
        sys.exit(f"{args.folder} holds no .md or .txt file")
    print(f"{len(corpus.chunks)} chunks: {len(corpus.added)} new, {len(corpus.removed)} gone")
    matrix = np.stack([chunk.vector for chunk in corpus.chunks])
    matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)

    texts = [f"[{chunk.path}]\n{chunk.text}" for chunk in corpus.chunks]

    def search(vector):
        return [texts[row] for row in np.argsort(matrix @ -vector)[:3]]

    retrieve = cache.retriever(search, name="rag-example", version=corpus.version, tags=["rag"])

    for question in filter(None, map(str.strip, sys.stdin)):
        passages = "\n\n".join(retrieve(embed(question)))
        messages = [
            {"role": "system", "content": f"Answer from these passages, and name the file.\n\n{passages}"},
            {"role": "user", "content": question},
        ]
        for chunk in client.chat.completions.create(model=args.model, messages=messages, stream=True):
            for choice in chunk.choices:
                print(choice.delta.content or "", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
