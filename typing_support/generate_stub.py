"""Write `triton_model_config.pyi`, the types of Triton's `ModelConfig`, which tritonclient does not ship.

`make pins` runs this, so that the types follow the pinned tritonclient.
"""

import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2
from grpc_tools import protoc
from tritonclient.grpc import model_config_pb2

NOTICE = "# Written by generate_stub.py from tritonclient's ModelConfig descriptor. Do not edit.\n"

descriptors = descriptor_pb2.FileDescriptorSet()
model_config_pb2.DESCRIPTOR.CopyToProto(descriptors.file.add())
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "descriptors").write_bytes(descriptors.SerializeToString())
    protoc.main(["protoc", f"--descriptor_set_in={folder}/descriptors", f"--pyi_out={folder}", "model_config.proto"])
    stub = Path(folder, "model_config_pb2.pyi").read_text()
Path(__file__).with_name("triton_model_config.pyi").write_text(NOTICE + stub)
