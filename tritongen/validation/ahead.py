"""Runs the source model on the samples on all cores, before validation asks for the answers one by one."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

from tritongen import progress
from tritongen.accuracy.frozen import cached_answers
from tritongen.data.dataset import Dataset, batched
from tritongen.errors import TritongenError
from tritongen.graph.session import RunError
from tritongen.inference.under_test import ModelUnderTest
from tritongen.parallel import in_order


def answer_ahead(subject: ModelUnderTest, is_cancelled: threading.Event | None = None) -> None:
    """Fill the cache of answers."""
    with suppress(TritongenError, RunError):  # Validation meets the same error, and reports it.
        if _has_foreseeable_requests(subject):
            _answer(subject, is_cancelled or threading.Event())


@contextmanager
def answering_ahead(subject: ModelUnderTest) -> Iterator[None]:
    """Fill the cache of answers during the block, and wait for that at its end."""
    is_cancelled = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            answering = pool.submit(answer_ahead, subject, is_cancelled)
            yield
            answering.result()
        finally:
            is_cancelled.set()


def _has_foreseeable_requests(subject: ModelUnderTest) -> bool:
    """Will validation send all the samples in plain batches? The user's code is not run for a second time."""
    record = subject.stored.onnx_record
    if record is None or record.is_taken_over or subject.sequencing or subject.settings.time_budget:
        return False
    has_files = subject.data is not None and not subject.data.is_code
    return has_files and record.interface.deterministic and not subject.expected


def _answer(subject: ModelUnderTest, is_cancelled: threading.Event) -> None:
    reference, interface, samples = subject.reference, subject.interface, subject.data
    if not (reference and interface and samples):
        return
    dataset = Dataset(samples, interface.inputs, subject.targets)
    done = 0
    batches = batched(dataset.labelled(), interface.usual_rows)
    with (
        progress.step(f"Running the source model of {subject.title}", "samples") as update,
        cached_answers(reference) as stored,
        closing(in_order(lambda batch: (len(batch.labels), stored.run(batch.feed)), batches)) as answered,
    ):
        for rows, _ in answered:
            done += rows
            update(done, dataset.count)
            if is_cancelled.is_set() or not stored.keeps_answers:
                break
