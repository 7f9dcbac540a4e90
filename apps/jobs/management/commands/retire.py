from apps.jobs.controls import Control
from apps.jobs.management.base import ControlCommand


class Command(ControlCommand):
    help = "Take a host out of the fleet. Running jobs finish."
    control = Control.RETIRE
