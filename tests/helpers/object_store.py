"""A real S3-compatible server, SeaweedFS, which checks keys and signatures."""

import json
import os
from contextlib import contextmanager

import pytest
import s3fs
from control_plane import free_ports, until

from tritongen.processes import spawn

SECRET = "not-for-any-log"


@contextmanager
def object_store(folder, host):
    """With the AWS_* variables pointing at it, and one bucket, `store`. Yields a client."""
    identity = {"name": "t", "credentials": [{"accessKey": "key", "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3", f"-s3.ip.bind={host}"]
    command += [f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false", "-master.peers=none"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=50", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    sockets = [f"/tmp/seaweedfs-*-{port}.sock" for port in ports]
    with spawn(command, folder / "log", cwd=folder, remove=sockets) as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        variables = {"ENDPOINT_URL": f"http://{host}:{ports[0]}", "ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": SECRET}
        for name, value in (variables | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}).items():
            patch.setenv(f"AWS_{name}", value)
        client = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        until(lambda: _make_bucket(client, server, folder / "log"))
        yield client


def _make_bucket(client, server, log):
    assert server.poll() is None, log.read_text()[-3000:]
    try:
        client.makedirs("store", exist_ok=True)
        client.pipe_file("store/ready", b"x" * 4096)
    except Exception as error:
        raise OSError(error) from error
