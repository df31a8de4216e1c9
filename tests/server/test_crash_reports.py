"""A crash is told by its signal and its top frames."""

import pytest
from timed_model import write_timed

import tritongen
from tritongen.server.logs import cause_of_death

STARTED = 'E0101 10:00:00.1 7 a.cc:1] "an earlier error"\n'
STRIPPED = """Signal (11) received.
 0# 0x000055A572CD552D in /opt/tritonserver/bin/tritonserver
 1# 0x00007F236245A050 in /lib/x86_64-linux-gnu/libc.so.6
 2# 0x00007F23624A3F16 in /usr/lib/x86_64-linux-gnu/libcuda.so.1
 3# 0x00007F23624A3F99 in /usr/lib/x86_64-linux-gnu/libcuda.so.1
 4# cudaEventRecord in /usr/local/cuda/lib64/libcudart.so.12
 5# State::Run(Request**, unsigned int) in /opt/backends/libtriton_tensorrt.so
 6# TRITONBACKEND_ModelInstanceExecute in /opt/backends/libtriton_tensorrt.so
 7# 0x00007F236244524A in /opt/tritonserver/lib/libtritonserver.so
 8# 0x00007F236244524B in /lib/x86_64-linux-gnu/libstdc++.so.6
 9# 0x00007F236244524C in /lib/x86_64-linux-gnu/libc.so.6
10# clone in /lib/x86_64-linux-gnu/libc.so.6
"""
ABORTED = """terminate called after throwing an instance of 'std::bad_alloc'
  what():  std::bad_alloc
Signal (6) received.
 0# triton::server::(anonymous namespace)::ErrorSignalHandler(int) at triton_signal.cc:?
 1# 0x00007F936DA56400 in /lib64/libc.so.6
 2# gsignal in /lib64/libc.so.6
 3# abort in /lib64/libc.so.6
 4# __gnu_cxx::__verbose_terminate_handler() in /lib64/libstdc++.so.6
 5# grow(unsigned long) at arena.cc:?
"""
FROM_UCX = """[host:1:0:9] Caught signal 11 (Segmentation fault: address not mapped to object at address 0x1c0)
==== backtrace (tid:      9) ====
 0 0x0000000000042520 __sigaction()  ???:0
 1 0x0000000000051234 cudaEventRecord()  ???:0
 2 0x0000000000039bb5 State::Run()  :0
=================================
"""


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            STRIPPED,
            "its top frames were libcuda.so.1, cudaEventRecord in libcudart.so.12, "
            "State::Run in libtriton_tensorrt.so, TRITONBACKEND_ModelInstanceExecute in libtriton_tensorrt.so, "
            "libtritonserver.so.",
        ),
        (
            ABORTED,
            "terminate called after throwing an instance of 'std::bad_alloc' what(): std::bad_alloc; "
            "its top frames were grow at arena.cc.",
        ),
        (FROM_UCX, "its top frames were cudaEventRecord, State::Run."),
        ("Signal (15) received.\n", "an earlier error"),
    ],
)
def test_the_top_frames_are_told_without_those_that_deliver_the_signal(log, cause):
    assert cause_of_death(STARTED + log) == cause


@pytest.mark.infrastructure
@pytest.mark.xdist_group("docker")
def test_a_crash_in_a_container(docker_client, triton_image, tmp_path):
    repository = write_timed(tmp_path / "repo/m", kill_at=20)
    source = repository / "m/1/model.py"
    source.write_text(source.read_text().replace("os.getppid(), 9)", "os.getppid(), 11); time.sleep(60)"))
    options = {"concurrency": 1, "bench": {"shared_memory": "system"}}
    results = tritongen.bench(repository, server="docker", image=triton_image, **options)
    (died,) = (finding for finding in results.findings if finding.code == "server-died")
    assert "was killed by SIGSEGV: its top frames were " in died.message
