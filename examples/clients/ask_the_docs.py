"""Answer a question from refengine's own docs: embed them, rerank the nearest, and ask a model.

    refengine serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        cross-encoder/ms-marco-MiniLM-L6-v2 -q q8_0 &
    pip install openai
    python ask_the_docs.py "Which command says whether a model wrote a saved reply?" [URL]
"""

import sys
from pathlib import Path

import numpy as np
from openai import OpenAI

question, url = [*sys.argv[1:], "http://127.0.0.1:8080"][:2]
client = OpenAI(base_url=f"{url}/v1", api_key="none")

passages = [
    (page.name, paragraph)
    for page in sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    for paragraph in page.read_text(encoding="utf-8").split("\n\n")
    if len(paragraph) > 80 and not paragraph.startswith(("|", "```"))
]

# Each task has one model here, so any name reaches it. An encoder reads each text by itself, which
# is quick and rough. Its vectors have a length of 1, so a dot product is a cosine.
texts = [question, *(text for _, text in passages)]
data = client.embeddings.create(model="any", input=texts).data
vectors = np.array([each.embedding for each in data])
nearest = [passages[i] for i in np.argsort(-vectors[1:] @ vectors[0])[:20]]

# A reranker reads the question together with each text, which is slower and better.
body = {"query": question, "documents": [text for _, text in nearest], "top_n": 1}
(best,) = client.post("/rerank", body=body, cast_to=object)["results"]
page, text = nearest[best["index"]]

messages = [{"role": "user", "content": f"{text}\n\nAnswer from that text: {question}"}]
reply = client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=80)
print(f"{reply.choices[0].message.content}\n\nFrom {page}.")
