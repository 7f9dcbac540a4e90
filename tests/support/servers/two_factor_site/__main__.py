import base64
import sys

from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.core.servers import basehttp
from django.core.wsgi import get_wsgi_application

from tests.support.servers.two_factor_site import PASSWORD, SEED, USERNAME

port, period_s = map(int, sys.argv[1:])
application = get_wsgi_application()
call_command("migrate", verbosity=0)
user = get_user_model().objects.create_user(USERNAME, password=PASSWORD)
user.totpdevice_set.create(name="app", key=base64.b32decode(SEED).hex(), step=period_s)
basehttp.run("127.0.0.1", port, application, threading=True)
