"""Which hosts a class may run on. Admission, the agent and claims all use these rules."""

from apps.fleet.models import Host
from apps.policies.models import Boundary, WorkloadClass


def may_run(host: Host, workload_class: WorkloadClass) -> bool:
    """Return true if the host meets the class's dedication and sandbox rules. The caller checks the region."""
    policy = workload_class.isolation
    if policy.require_sandbox and host.sandboxed is False:
        return False
    if host.dedicated_to_id is not None:
        return host.dedicated_to_id == workload_class.pk
    return policy.boundary != Boundary.HOST


def describe_missing_host(workload_class: WorkloadClass, region: str) -> tuple[str, str]:
    """Return a sentence that describes the host that the class needs, and the command that starts one."""
    policy = workload_class.isolation
    command = f"loadline worker --host NAME --region {region}"
    wanted = f"a host in the region {region}"
    if policy.boundary == Boundary.HOST:
        wanted += " that is dedicated to it"
        command += f" --dedicated-to {workload_class}"
    if policy.require_sandbox:
        wanted += ", with Chromium's sandbox on"
    return f"The class {workload_class} needs {wanted}, and the fleet has none.", command


def format_no_host_message(workload_class: WorkloadClass, region: str) -> str:
    missing, command = describe_missing_host(workload_class, region)
    return f"{missing} `{command}` adds a host."
