"""Pages are registered here, so that only a process that serves them imports them."""

from django.contrib import admin
from django.contrib.auth.models import User
from django.urls import path
from django.views.generic import RedirectView

from apps.capacity.models import LimitRequest, Measurement
from apps.console.pages import (
    alerts,
    canaries,
    classes,
    comparisons,
    deliveries,
    events,
    fleet,
    identities,
    incidents,
    jobs,
    limit_requests,
    limits,
    measurements,
    people,
    planning,
    profiles,
    promotions,
    provider_groups,
    recurring,
    releases,
    routes,
    subscriptions,
)
from apps.core.models import Event, Token
from apps.fleet.models import Group, Host, Limit, Peak
from apps.identities.models import Identity
from apps.incidents.models import Alert, Incident
from apps.jobs.models import Job, Lease, RecurringJob
from apps.notifications.models import Delivery, Subscription
from apps.policies.models import (
    IsolationPolicy,
    Profile,
    ProfileApproval,
    ProviderGroup,
    Region,
    Release,
    Route,
    WorkloadClass,
)
from apps.rollouts.models import Canary, Comparison, Promotion

admin.site.register(Job, jobs.JobAdmin)
admin.site.register(Event, events.EventAdmin)
admin.site.register(Host, fleet.HostAdmin)
admin.site.register(Group, fleet.GroupAdmin)
admin.site.register(Lease, fleet.LeaseAdmin)
admin.site.register(Incident, incidents.IncidentAdmin)
admin.site.register(Alert, alerts.AlertAdmin)
admin.site.register(Subscription, subscriptions.SubscriptionAdmin)
admin.site.register(Delivery, deliveries.DeliveryAdmin)
admin.site.register(Peak, planning.PeakPage)
admin.site.register(Release, releases.ReleaseAdmin)
admin.site.register(Comparison, comparisons.ComparisonAdmin)
admin.site.register(Canary, canaries.CanaryAdmin)
admin.site.register(Promotion, promotions.PromotionAdmin)
admin.site.register(Measurement, measurements.MeasurementPage)
admin.site.register(LimitRequest, limit_requests.LimitRequestPage)
admin.site.register(Limit, limits.LimitPage)
admin.site.register(WorkloadClass, classes.WorkloadClassAdmin)
admin.site.register(IsolationPolicy, classes.IsolationPolicyAdmin)
admin.site.register(Profile, profiles.ProfileAdmin)
admin.site.register(ProfileApproval, profiles.ProfileApprovalAdmin)
admin.site.register(Route, routes.RouteAdmin)
admin.site.register(Region, routes.RegionAdmin)
admin.site.register(Identity, identities.IdentityAdmin)
admin.site.register(RecurringJob, recurring.RecurringJobAdmin)
admin.site.register(User, people.UserAdmin)
admin.site.register(ProviderGroup, provider_groups.ProviderGroupAdmin)
admin.site.register(Token, people.TokenAdmin)

urlpatterns = [path("", RedirectView.as_view(pattern_name="admin:index")), path("admin/", admin.site.urls)]
