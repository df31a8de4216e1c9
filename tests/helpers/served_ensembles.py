from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import tritonclient.grpc as triton

from tritongen.repository.listing import list_models
from tritongen.server.choice import choose_server
from tritongen.server.kinds import ServerOptions


@contextmanager
def serve_ensembles(repository):
    """Load all the ensembles at once. `serve` would load the models one after another, and each step twice."""
    ensembles = [model for model in list_models(repository) if model.members]
    with choose_server(ServerOptions(), ensembles).start(repository, ensembles) as running:
        with triton.InferenceServerClient(running.grpc) as client, ThreadPoolExecutor(len(ensembles)) as pool:
            list(pool.map(client.load_model, [model.name for model in ensembles]))
        yield running
