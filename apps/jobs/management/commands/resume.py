from apps.jobs.controls import Control
from apps.jobs.management.base import ControlCommand


class Command(ControlCommand):
    help = "Put a class, a host or a group back to serving."
    control = Control.RESUME
