"""Answers a question from documents: LangChain embeds and retrieves them, and the reranker picks one."""

import json

import common  # isort: split

import httpx
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

QUESTION = "What is the name of the lighthouse keeper's cat?"
TEXTS = [
    "The ferry leaves the harbour at nine each morning.",
    "The lighthouse keeper has a cat named Biscuit.",
    "Sourdough bread needs a starter, flour, water and salt.",
    "The lighthouse was built in 1874.",
    "Python's lists are mutable, and its tuples are not.",
]

server = {"base_url": f"{common.URL}/v1", "api_key": common.KEY}
embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **server)
found = [
    each.page_content for each in InMemoryVectorStore.from_texts(TEXTS, embeddings).as_retriever().invoke(QUESTION)
]
body = {"model": "reranker", "query": QUESTION, "documents": found, "top_n": 1}
(best,) = httpx.post(f"{common.URL}/v1/rerank", json=body).raise_for_status().json()["results"]
answer = ChatOpenAI(model="chat", temperature=0, **server).invoke(f"{best['document']['text']}\n\n{QUESTION}")
print(json.dumps({"retrieved": found[0], "best": best["document"]["text"], "answer": answer.content}))
