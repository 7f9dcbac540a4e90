"""Explanations of why a job waits, has failed or may be incomplete, with advice for each code."""

from apps.core.failures import ErrorKind
from apps.jobs.queue.wait_reasons import WaitingFor

WAIT_REASONS = {
    WaitingFor.SCHEDULE: ("its time", "It was asked to start later, or pauses before another attempt."),
    WaitingFor.PAUSE: ("a pause to end", "Its class is paused, or so is every host that may run it."),
    WaitingFor.HOST: ("a host", "No host that may run it is ready, with memory, disk and processes to spare."),
    WaitingFor.IDENTITY: ("its identity", "An identity runs one job at a time, and another job is ahead."),
    WaitingFor.ROUTE: ("its route", "The route is at its ceiling, or the class has none in this region."),
    WaitingFor.CEILING: ("its class's ceiling", "The class runs as many jobs as it may in the whole fleet."),
    WaitingFor.SLOT: ("a slot", "It starts when a host has room for it and its turn has come."),
}
ERROR_KINDS = {
    ErrorKind.APPLICATION: ("The page or a step went wrong", "Correct the job or the page, and submit it again."),
    ErrorKind.TIMEOUT: (
        "It ran out of time",
        "Check that what it waited for does appear. If the site is only slow, give the job or the step more time.",
    ),
    ErrorKind.NETWORK: (
        "The site could not be reached",
        "Check the address, and that the site answers from the job's route. Then run it again.",
    ),
    ErrorKind.POLICY: ("Policy does not allow it", "Ask the class's owner. As it is, it would be refused again."),
    ErrorKind.CAPACITY: (
        "The fleet had no room for it",
        "Run it again when the queue is shorter. If this is common, measure the class or add a host.",
    ),
    ErrorKind.INFRASTRUCTURE: (
        "A browser or a host failed under it",
        "Run it again. If this repeats, look at the host of its last attempt.",
    ),
}
_NOT_SETTLED_ADVICE = (
    "If what was pending adds content, wait for that content with wait_for, and raise timeout_s if need be. "
    'If it adds none, set wait_until to "load".'
)
INCOMPLETE_WARNINGS = {
    "not_settled": ("The page was still loading or changing when the wait for it ended.", _NOT_SETTLED_ADVICE),
    "resource_failed": ("Something that the page asked for did not load.", "Check the addresses in the warnings."),
    "denied": (
        "The page asked for an address that the route does not allow.",
        "If the page needs that address, ask an admin to allow it on the route.",
    ),
    "content_clipped": (
        "Part of the content is behind a scroll bar, or beyond the page or the paper.",
        "Try a larger viewport or paper.",
    ),
    "page_truncated": (
        "The page kept growing or stopped its own loading, so its end is missing.",
        "To load more of a page that grows, add scroll steps.",
    ),
}
"""The cause and the advice for each code in `warning_codes.INCOMPLETE`."""
_ADVICE_BY_CODES = {
    "http_error": "Check the address and the login. To capture an error page, list its status in accept_status.",
    "not_a_page": "The address is a file. Fetch it with a download step.",
    "asset_missing": "Send the file with the document, in assets.",
    "step_failed wait_failed expectation_failed": "Compare the selector with the page as it was when the job failed.",
    "script_error result_invalid": "Correct the step's script. Its value must be JSON.",
    "too_large_for_jpeg": "Ask for a PNG, or for a part of the page.",
    "too_large_for_webp": "Ask for a PNG or a JPEG, or for a part of the page.",
    "resource_failed console_error content_clipped page_truncated": "Mend the page, or take this code out of fail_on.",
    "not_settled": f"{_NOT_SETTLED_ADVICE} To accept the page as it is, take this code out of fail_on.",
    "selector_outdated": "Record the journey again, or take this code out of fail_on.",
    "page_crashed": "The page may need too much memory. Try a smaller part of it, or block images and media.",
    "invalid_totp_seed": "Use `totp` for a site's setup key or otpauth:// URL, and `secret` for other secrets.",
    "unknown_secret": "Ask the class's owner to set that secret on the identity.",
    "name_not_resolved": "Check the spelling of the site's name, and that the host can resolve it.",
    "proxy_unreachable proxy_auth_failed proxy_refused proxy_error": "Ask an admin to check the route's proxy.",
    "bad_certificate": "Ask an admin to add a private authority to the route. Otherwise the site must fix this.",
    "tls_failed": "The site's TLS settings must be fixed. Another attempt would fail in the same way.",
    "client_certificate_required bad_client_certificate": "Ask the class's owner to set the identity's certificate.",
    "redirect_loop bad_redirect unsafe_port": "Check where the address leads. Another attempt would end alike.",
    "destination_denied": "If the job should reach that address, ask an admin to allow it on the route.",
    "sandbox_unavailable": "Ask an operator to enable the sandbox on the host, or an admin to list that address.",
    "profile_not_approved": "Ask the class's owner or an approver to approve the profile on the active release.",
    "limit_exceeded": "Ask for less in one job, or ask the class's owner to raise the limit that is named.",
    "no_eligible_host": "Start a host that may run the class, and run the job again.",
    "no_content": "The site sent no page for that address. Check it.",
    "capture_failed": "Change the output's options, as the message says.",
    "page_closed": "The page closed its own window. End the job before the step that makes it do so.",
    "page_failed": "Run it again. If this repeats, add console to the job's diagnostics, which may say more.",
    "context_refused": "Check the profile and the job's cookies, or import the identity's session again.",
    "timeout": "Check that what it waited for does appear. If the site is only slow, raise the job's timeout_s.",
    "step_timeout": "Check that what the step waited for does appear. If the site is only slow, raise its timeout_s.",
    "connection_refused connection_timed_out address_unreachable": (
        "Check the address and its port, and that the site answers from the job's route."
    ),
    "connection_reset bad_response download_failed network_error": (
        "Run it again. If this repeats, the site or a proxy breaks its answers off."
    ),
    "login_required": (
        "Open the job's identity. If it needs a login, its class's owner sets the secret again or imports a session. "
        "If it does not, the next job logs in: check what this one had done before you run it again."
    ),
    "function_failed": "Check the job's params, or mend the function at the line that is named.",
    "function_missing": "Ask an operator to put the function's file on every host, or to correct its name.",
    "function_changed": "Submit it anew: with params if the class has a function now, and with a page if it has none.",
    "trace_refused": "Ask for the console and the failed requests only. A trace would hold the identity's session.",
    "forbidden": "Ask an admin to make you a submitter of the class again.",
    "route_missing": "Name another region, or ask an admin to give the class a route in this one.",
    "assignment_changed": "Run it again. The new job takes the class's present route and profile.",
    "out_of_sockets": "Run it again. If this repeats, ask an operator to let the host open more files.",
    "out_of_processes": "Run it again. If this repeats, ask an operator to raise the host's pids.max.",
    "out_of_memory browser_service_crashed": "Run it again. If this repeats, have the host's memory checked.",
    "disk_full": "Ask an operator to free space in the host's /tmp, and run it again.",
    "host_network_changed": "Run it again. If this repeats, ask an operator what changes the host's network.",
    "internal_error": "Run it again. The log of the attempt's host says what went wrong in Loadline.",
    "storage_failed": "Ask an operator to check the storage for artifacts, and run it again.",
    "cannot_decrypt": "Ask an operator to give the host the fleet's encryption keys.",
    "outcome_unknown": "Look at the site before you run it again: its steps may already have taken effect.",
}
_ADVICE_BY_CODE = {code: advice for codes, advice in _ADVICE_BY_CODES.items() for code in codes.split()}
_TITLE_BY_CODE = {
    "not_settled": "The page did not finish loading",
    "login_required": "Its identity is not logged in",
    "function_failed": "The class's Python function raised an error",
    "function_missing": "The host cannot load the class's Python function",
    "function_changed": "The class gained or lost its function while the job waited",
    "trace_refused": "A job with an identity or a function gets no trace",
}


def get_error_title(kind: ErrorKind, code: str) -> str:
    return _TITLE_BY_CODE.get(code, ERROR_KINDS[kind][0])


def get_error_advice(kind: ErrorKind, code: str) -> str:
    return _ADVICE_BY_CODE.get(code, ERROR_KINDS[kind][1])
