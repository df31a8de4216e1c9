"""Triton 2.68 needs a flag for shared memory, which the real server here refuses, as all older ones do."""

import numpy as np
import pytest
from own_server import write_server
from timed_model import write_timed

import tritongen
from tritongen.benchmarking.shared_memory import shared_region
from tritongen.server.client import RequestFailed
from tritongen.server.launch import ALLOW_SHARED_MEMORY

SHARED = {"shared_memory": "system", "max_seconds": 0.1}


def starts(tmp_path):
    return [ALLOW_SHARED_MEMORY in line for line in (tmp_path / "starts").read_text().splitlines()]


@pytest.mark.server
def test_an_older_server_is_started_again_without_the_flag(tmp_path):
    server = write_server(tmp_path / "tritonserver", before=f'echo "$@" >> {tmp_path}/starts')
    results = tritongen.bench(write_timed(tmp_path / "repo/m"), server=server, concurrency=1, bench=SHARED)
    assert (results.measurements[0].shared_memory, results.measurements[0].errors) == ("system", 0)
    assert starts(tmp_path) == [True, False]


@pytest.mark.server
def test_serve_gives_a_newer_server_the_flag_only_for_a_model_that_shares_memory(tmp_path, zoo_model):
    takes_flag = (
        f'echo "$@" >> {tmp_path}/starts\nfor a; do shift; [ "$a" = {ALLOW_SHARED_MEMORY} ] || set -- "$@" "$a"; done'
    )
    server = write_server(tmp_path / "tritonserver", before=takes_flag)
    for bench in ({}, SHARED):
        tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", name="m", bench=bench)
        with tritongen.serve(tmp_path / "repo", server=server):
            pass
    assert starts(tmp_path) == [False, True]


def test_a_refusal_says_how_to_start_the_server():
    class Refusing:
        def share(self, kind, name, handle, size):
            message = "Client shared memory is disabled. Start the server with '--allow-client-shm=true' to enable."
            raise RequestFailed("request-failed", name, message)

    feeds = [{"x": np.ones(4, np.float32)}]
    with pytest.raises(tritongen.Unavailable) as caught, shared_region(Refusing(), "system", feeds, feeds):
        pass
    assert caught.value.finding.remedy.startswith("Have it started with --allow-client-shm=true")
