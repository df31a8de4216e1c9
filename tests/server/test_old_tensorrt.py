"""What can be shown of the embedded server with a real classic TensorRT, without a GPU."""

import re
import subprocess

import native
import pytest
from plan_conformance import X, Y
from support import ROOT

from tritongen.records.model import Toolchain
from tritongen.runners.probes import probe_python
from tritongen.server.client import Client, RequestFailed
from tritongen.server.embedded import Runtimes, embedded_server
from tritongen.server.launch import Launch


@pytest.mark.server
def test_the_builders_python_hosts_the_backend(tmp_path):
    """The backend gives this refusal only after it has imported TensorRT and completed the config."""
    python = native.builder_python()
    toolchain = Toolchain(library="tensorrt", version=probe_python(python, "tensorrt")["version"])
    (tmp_path / "m/1").mkdir(parents=True)
    (tmp_path / "m/1/model.plan").write_bytes(b"unread")
    config = f'platform: "tensorrt_plan"\nmax_batch_size: 8\ninstance_group {{ kind: KIND_CPU count: 1 }}\n{X}{Y}'
    (tmp_path / "m/config.pbtxt").write_text(config)
    with (
        embedded_server(Launch(tmp_path), Runtimes(tensorrt=toolchain, builder_python=python), False) as endpoint,
        Client(endpoint) as client,
        pytest.raises(RequestFailed, match="supports only GPU device"),
    ):
        client.load("m")


def test_it_has_the_names_that_the_backend_uses():
    python = native.builder_python()
    source = (ROOT / "tritongen/server/backends/tensorrt_model.py").read_text()
    owners = {"engine": "ICudaEngine.", "context": "IExecutionContext.", "runtime": "Runtime.", "trt": ""}
    owners |= {"old_engine": "ICudaEngine."} if probe_python(python, "tensorrt")["version"].startswith("8.") else {}
    names = {owners[owner] + name for owner, name in re.findall(rf"\b({'|'.join(owners)})\.([a-zA-Z]\w+)", source)}
    names.discard("Runtime.engine_host_code_allowed")  # It is set only where it exists.
    assert len(names) > 15
    subprocess.run([python, "-c", "import tensorrt; " + "; ".join(f"tensorrt.{name}" for name in names)], check=True)
