"""The embedded server, a binary and a URL. Docker has a module of its own."""

import json
import os
import resource
import shlex
import signal
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from damage import corrupt
from support import BRIEFLY, TRITONGEN, cli_json, codes, heeding_ctrl_c, processes_with, snapshot, wait_for
from timed_model import write_timed

import tritongen
from tritongen.server.client import Client
from tritongen.server.embedded import Runtimes, prepare

pytestmark = pytest.mark.server


@pytest.fixture
def repository(zoo_model, tmp_path):
    tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", name="m")
    return tmp_path / "repo"


@pytest.fixture
def tritonserver(tmp_path):
    def write(*flags):
        command, variables, _ = prepare(Runtimes())
        settings = [f"{name}={value}" for name, value in variables.items()]
        path = tmp_path / "tritonserver"
        path.write_text(f'#!/bin/sh\nexec env {shlex.join([*settings, *command, *map(str, flags)])} "$@"\n')
        path.chmod(0o755)
        return str(path)

    return write


@pytest.fixture
def certificate(tmp_path):
    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run([*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    return key, cert


def test_a_local_binary(repository, tritonserver):
    results = tritongen.validate(repository, server=tritonserver())
    assert (results.exit_code, results.validations[0].server.kind) == (0, "binary")
    assert processes_with(repository) == []


def test_an_early_death_is_reported_with_its_cause(repository, tritonserver):
    with pytest.raises(tritongen.Failed, match=r"While starting.*--log-format"):
        tritongen.validate(repository, server=tritonserver("--log-format=nonsense"))


def test_the_embedded_server_writes_no_bytecode_into_a_python_model(tmp_path):
    repository = write_timed(tmp_path / "repo/m")
    with tritongen.serve(repository, server="embedded") as endpoint, Client(endpoint) as client:
        assert client.is_ready("m")
    assert list(repository.rglob("__pycache__")) == []


def test_a_taken_port(repository):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        status, results = cli_json("serve", repository, "--http-port", holder.getsockname()[1], "--grpc-port", 0)
    assert (status, results["findings"][0]["code"]) == (3, "port-taken")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_tritongen(ending, repository):
    command = [*TRITONGEN, "serve", repository, "--http-port", "0", "--grpc-port", "0", "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=heeding_ctrl_c) as process:
        try:
            connection = HTTPConnection(json.loads(process.stdout.readline())["http"])
            connection.request("GET", "/v2")
            server_id = json.load(connection.getresponse())["name"]
            assert len(processes_with(server_id)) >= 3
            assert list(Path("/dev/shm").glob(f"{server_id}*"))
        finally:
            process.send_signal(ending)
    assert process.returncode == (-9 if ending == signal.SIGKILL else 0)
    wait_for(lambda: not processes_with(server_id) and not list(Path("/dev/shm").glob(f"{server_id}*")), 10)


def test_run_fails_against_a_url_that_serves_a_corrupted_model(repository, zoo_model, tmp_path):
    corrupt(repository / "m/1/model.onnx")
    with tritongen.serve(repository) as endpoint:
        for url in (f"grpc://{endpoint.grpc}", f"http://{endpoint.http}"):
            status, results = cli_json(
                "run", zoo_model("plain_batch"), "--name", "m", "-o", tmp_path / "new", "--server", url
            )
            assert (status, results["findings"][-1]["code"]) == (1, "validation-failed")


def test_models_are_loaded_at_a_url_only_on_request(repository):
    with tritongen.serve(repository) as endpoint, Client(endpoint) as client:
        client.unload("m")
        url = f"grpc://{endpoint.grpc}"
        assert codes(tritongen.validate(repository, server=url)) == ["model-not-ready"]
        assert not client.is_ready("m")
        assert tritongen.validate(repository, server=url, load=True).passed
        assert client.is_ready("m")


def test_grpc_with_tls_and_a_token(repository, tritonserver, certificate, tmp_path):
    key, cert = certificate
    from tritongen.server.binary import binary_server
    from tritongen.server.launch import Launch

    flags = ["--grpc-use-ssl=1", f"--grpc-server-cert={cert}", f"--grpc-server-key={key}", "--load-model=m"]
    server = tritonserver(*flags, "--grpc-restricted-protocol=metadata,inference:key=s3cret")
    with binary_server([server], Launch(repository)) as endpoint:
        url, header = f"grpcs://localhost:{endpoint.grpc.split(':')[1]}", "triton-grpc-protocol-key: s3cret"
        assert tritongen.run(
            repository / "m/1/model.onnx",
            tmp_path / "new",
            name="m",
            server=url,
            ca_cert=cert,
            headers=[header],
            bench=BRIEFLY,
        ).passed
        for options in ({"ca_cert": cert}, {"headers": [header]}):
            with pytest.raises(tritongen.Unavailable, match="No Triton answers"):
                tritongen.validate(repository, server=url, **options)
    assert not any(b"s3cret" in content for content in snapshot(tmp_path / "new-results").values())


def test_https_behind_a_gateway_that_wants_a_token(repository, certificate):
    class Gateway(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers["Authorization"] != "Bearer s3cret":
                self.send_error(401)
                return
            upstream = HTTPConnection(endpoint.http)
            upstream.request(self.command, self.path.removeprefix("/triton"), body, dict(self.headers))
            reply = upstream.getresponse()
            self.send_response(reply.status)
            for header in reply.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.read())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    key, cert = certificate
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    ThreadingHTTPServer.request_queue_size = 128
    with tritongen.serve(repository) as endpoint, ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        gateway.socket = context.wrap_socket(gateway.socket, server_side=True)
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        options = {"server": f"https://localhost:{gateway.server_port}/triton", "ca_cert": cert}
        try:
            results = tritongen.validate(repository, headers=["Authorization: Bearer s3cret"], **options)
            assert [check.status for check in results.validations[0].checks[:2]] == ["not run", "passed"]
            assert tritongen.bench(
                repository, headers=["Authorization: Bearer s3cret"], concurrency=2, bench=BRIEFLY, **options
            ).passed
            with pytest.raises(tritongen.Unavailable, match="No Triton answers"):
                tritongen.validate(repository, **options)
        finally:
            gateway.shutdown()


def test_http_leaves_no_descriptors_open_and_works_beyond_a_thousand(repository):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2048:
        pytest.skip("needs a limit of 2,048 open files")
    with tritongen.serve(repository) as endpoint, ExitStack() as stack:
        for _ in range(1024):
            stack.callback(os.close, os.dup(1))
        before, url = len(os.listdir("/proc/self/fd")), f"http://{endpoint.http}"
        assert tritongen.validate(repository, server=url).passed
        assert tritongen.bench(repository, server=url, bench=BRIEFLY).measurements[1].requests > 0
        assert len(os.listdir("/proc/self/fd")) < before + 10
