from apps.jobs.controls import Control
from apps.jobs.management.base import ControlCommand


class Command(ControlCommand):
    help = "Stop a class, a host or a group from starting jobs. Running jobs finish."
    control = Control.PAUSE
