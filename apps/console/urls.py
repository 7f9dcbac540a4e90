"""Register the model admins and define the console's URLs. Only a process that serves the console imports this."""

from django.contrib import admin
from django.contrib.auth.models import User
from django.urls import path
from django.views.generic import RedirectView

from apps.capacity.models import LimitRequest, Measurement
from apps.console.pages import event_admin
from apps.console.pages.capacity import limit_admin, limit_request_admin, measurement_admin, planner_admin
from apps.console.pages.fleet import admin as fleet_admin
from apps.console.pages.incidents import alert_admin, incident_admin
from apps.console.pages.jobs import job_admin, recurring_job_admin
from apps.console.pages.notifications import delivery_admin, subscription_admin
from apps.console.pages.policy import class_admin, identity_admin, profile_admin, route_admin
from apps.console.pages.releases import canary_admin, comparison_admin, promotion_admin, release_admin
from apps.console.pages.users import provider_group_admin, user_admin
from apps.core.models import Event, Token
from apps.fleet.models import Group, Host, Limit, Peak
from apps.identities.models import Identity
from apps.incidents.models import Alert, Incident
from apps.jobs.models import Job, Lease, RecurringJob
from apps.notifications.models import Delivery, Subscription
from apps.policies import models as policies
from apps.rollouts.models import Canary, Comparison, Promotion

admin.site.register(Job, job_admin.JobAdmin)
admin.site.register(Event, event_admin.EventAdmin)
admin.site.register(Host, fleet_admin.HostAdmin)
admin.site.register(Group, fleet_admin.GroupAdmin)
admin.site.register(Lease, fleet_admin.LeaseAdmin)
admin.site.register(Incident, incident_admin.IncidentAdmin)
admin.site.register(Alert, alert_admin.AlertAdmin)
admin.site.register(Subscription, subscription_admin.SubscriptionAdmin)
admin.site.register(Delivery, delivery_admin.DeliveryAdmin)
admin.site.register(Peak, planner_admin.PeakAdmin)
admin.site.register(policies.Release, release_admin.ReleaseAdmin)
admin.site.register(Comparison, comparison_admin.ComparisonAdmin)
admin.site.register(Canary, canary_admin.CanaryAdmin)
admin.site.register(Promotion, promotion_admin.PromotionAdmin)
admin.site.register(Measurement, measurement_admin.MeasurementAdmin)
admin.site.register(LimitRequest, limit_request_admin.LimitRequestAdmin)
admin.site.register(Limit, limit_admin.LimitAdmin)
admin.site.register(policies.WorkloadClass, class_admin.WorkloadClassAdmin)
admin.site.register(policies.IsolationPolicy, class_admin.IsolationPolicyAdmin)
admin.site.register(policies.Profile, profile_admin.ProfileAdmin)
admin.site.register(policies.ProfileApproval, profile_admin.ProfileApprovalAdmin)
admin.site.register(policies.Route, route_admin.RouteAdmin)
admin.site.register(policies.Region, route_admin.RegionAdmin)
admin.site.register(Identity, identity_admin.IdentityAdmin)
admin.site.register(RecurringJob, recurring_job_admin.RecurringJobAdmin)
admin.site.register(User, user_admin.UserAdmin)
admin.site.register(policies.ProviderGroup, provider_group_admin.ProviderGroupAdmin)
admin.site.register(Token, user_admin.TokenAdmin)

urlpatterns = [path("", RedirectView.as_view(pattern_name="admin:index")), path("admin/", admin.site.urls)]
