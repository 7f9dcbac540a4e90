"""The status that the command, the API, the metrics and the console's overview all show."""

from apps.incidents import status
from apps.notifications import subscription_health


def get_status() -> status.FleetStatus:
    """Return the fleet's status, including the failing subscriptions, which `incidents` cannot import."""
    return status.get_status(subscription_health.find_failing_subscriptions())
