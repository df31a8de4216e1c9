"""Holds the service of examples/embeddings to sentence-transformers, on its samples and on long and odd texts.

    python benchmarks/text_embeddings.py PYTHON [--server PATH]

PYTHON is an interpreter that has sentence-transformers, which brings torch and so stays out of tritongen's environment.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

import tritongen

EXAMPLE = Path(__file__).parent.parent / "examples/embeddings"
LEAST_COSINE = 0.9999
THEIRS = """
import json, sys
from sentence_transformers import SentenceTransformer
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
json.dump(model.encode(json.load(sys.stdin)).tolist(), sys.stdout)
"""


def texts():
    lines = (EXAMPLE / "sentences.txt").read_text(encoding="utf-8").splitlines()
    long = [" ".join(lines[start : start + count]) for start, count in ((0, 10), (5, 18), (0, 25), (9, 39), (0, 48))]
    return [*lines, *long, "", "  spaces\tand\nlines ", "日本語のテキスト 🙂", "a" * 5000, "[CLS] [SEP] [PAD]"]


def ask(address, batch):
    tensor = triton.InferInput("text", [len(batch), 1], "BYTES")
    tensor.set_data_from_numpy(np.array(batch, object).reshape(-1, 1))
    with triton.InferenceServerClient(address) as client:
        return client.infer("embed", [tensor]).as_numpy("embedding")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("python")
    parser.add_argument("--server", default="embedded")
    arguments, sent = parser.parse_args(), texts()
    answer = subprocess.run(
        [arguments.python, "-c", THEIRS], input=json.dumps(sent), stdout=subprocess.PIPE, text=True, check=True
    )
    theirs, worst = np.array(json.loads(answer.stdout)), 1.0
    with tempfile.TemporaryDirectory() as scratch:
        repository = Path(scratch, "repo")
        assert tritongen.build(EXAMPLE / "tritongen.yaml", repository).passed
        with tritongen.serve(repository, server=arguments.server) as server, ThreadPoolExecutor(8) as pool:
            for rows in (1, 7):
                batches = [sent[start : start + rows] for start in range(0, len(sent), rows)]
                ours = np.concatenate(list(pool.map(lambda batch: ask(server.grpc, batch), batches)))
                cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
                print(f"{len(sent)} texts, {rows} a request, 8 in flight: the lowest cosine is {cosines.min():.7f}")
                worst = min(worst, cosines.min())
    return int(not worst >= LEAST_COSINE)


if __name__ == "__main__":
    sys.exit(main())
