"""A Python model with a known service time, which can stall, fail, kill its server, or answer wrongly under load."""

SOURCE = """
import os
import time
import triton_python_backend_utils as pb

class TritonPythonModel:
    count = 0

    def execute(self, requests):
        started, responses = time.perf_counter(), []
        self.count += 1
        for request in requests:
            x = request.inputs()[0].as_numpy()
            if {fail_every} and self.count > 40 and self.count % {fail_every} == 0:
                responses.append(pb.InferenceResponse(error=pb.TritonError("planted")))
            else:
                responses.append(pb.InferenceResponse([pb.Tensor("y", x + ({mixes} and len(requests) > 1))]))
        stall = {stall} if {stall_every} and self.count % {stall_every} == 0 else 0
        if self.count == {kill_at}:
            os.kill(os.getppid(), 9)
        if {hang_at} and self.count >= {hang_at}:
            stall = 600
        time.sleep(max(0, {service} + stall - (time.perf_counter() - started)))
        return responses
"""
TENSORS = (
    'input {{ name: "x" data_type: TYPE_FP32 dims: {0} }}\noutput {{ name: "y" data_type: TYPE_FP32 dims: {0} }}\n'
)


def write_timed(folder, service=0.0, config="", width=4, **faults):
    (folder / "1").mkdir(parents=True)
    settings = dict.fromkeys(["stall", "stall_every", "fail_every", "mixes", "hang_at", "kill_at"], 0) | faults
    (folder / "1/model.py").write_text(SOURCE.format(service=service, **settings))
    (folder / "config.pbtxt").write_text(
        f'# Mine.\nbackend: "python"\nmax_batch_size: 8\n{TENSORS.format(width)}{config}\n'
    )
    return folder.parent
