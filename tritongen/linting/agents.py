"""A model's repository agents."""

from tritongen.linting.model import LintedModel
from tritongen.repository.agents import CHECKSUM, locate_checksum_faults


def check_agents(model: LintedModel) -> None:
    triton_release = model.target.release
    for index, agent in enumerate(model.config.model_repository_agents.agents):
        if triton_release and agent.name != CHECKSUM:
            message = f"The stock image of Triton {triton_release.name} has no repository agent '{agent.name}'."
            remedy = f"Serve the model on an image that has it. Stock images have only '{CHECKSUM}'."
            model.report("agent-not-in-release", message, remedy, ("model_repository_agents", "agents", index, "name"))
    for fault in locate_checksum_faults(model.folder, model.config):
        at = model.map_entry(("model_repository_agents", "agents", fault.agent, "parameters"), fault.key)
        about = model.file_place(fault.file) if fault.file else None
        model.report("checksum", fault.message, fault.remedy, at, about=about, relies_on=[model.place("versions")])
