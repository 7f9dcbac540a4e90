"""Helpers for the tests that use a running system."""

import threading

APPROVE = """
    INSERT INTO fleet_limit (workload_class_id, region_id, release_id, shape, basis, per_host, per_group, carried,
                             emergency_memory, on_margin_lost)
    SELECT class.id, host.region_id, release.id, %(shape)s, 'approved', %(per_host)s, %(per_group)s, %(per_host)s,
           %(threshold)s, %(action)s
    FROM policies_workloadclass class, fleet_host host, policies_release release WHERE class.name = %(name)s
"""


def the_host(system):
    [host] = system.api.get("hosts").json()["results"]
    return host


def approve(system, name, per_host, per_group, threshold=0.1, action="reduce"):
    terms = {"per_host": per_host, "per_group": per_group, "threshold": threshold, "action": action}
    system.sql(APPROVE, terms | {"name": name, "shape": the_host(system)["shape"]})


def submit(system, url, **fields):
    response = system.api.post("jobs", json={"url": url, "output": "content", **fields})
    assert response.status_code == 202, response.text
    return response.json()["id"]


def succeeded(system, job_id):
    """Wait for the job to succeed, and return its attempts."""
    job = system.api.get(f"jobs/{job_id}", headers={"Prefer": "wait=110"}).json()
    assert (job["state"], job["error"]) == ("succeeded", None)
    return job["attempts"]


def held_page(site, path, page="<p>Answered"):
    """Add a page that responds only once an event is set. Return its URL and the event."""
    release = threading.Event()
    return site.add(path, lambda visit: release.wait(200) and page), release
