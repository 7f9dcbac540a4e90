"""Pages are registered here, so that only a process that serves them imports them."""

from django.contrib import admin
from django.urls import path
from django.views.generic import RedirectView

from apps.console.pages import events, fleet, jobs
from apps.core.models import Event
from apps.fleet.models import Group, Host
from apps.jobs.models import Job, Lease
from apps.policies.models import Release

admin.site.register(Job, jobs.JobPage)
admin.site.register(Event, events.EventPage)
admin.site.register(Host, fleet.HostPage)
admin.site.register(Group, fleet.GroupPage)
admin.site.register(Lease, fleet.LeasePage)
admin.site.register(Release, fleet.ReleasePage)

urlpatterns = [path("", RedirectView.as_view(pattern_name="admin:index")), path("admin/", admin.site.urls)]
