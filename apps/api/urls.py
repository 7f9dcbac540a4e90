"""The API's URL configuration."""

from django.urls import include, path
from drf_spectacular.views import SpectacularJSONAPIView, SpectacularSwaggerView
from rest_framework.routers import SimpleRouter

from apps.api import problems
from apps.api.views import (
    bulk_jobs,
    captures,
    events,
    fleet,
    health,
    incidents,
    jobs,
    notifications,
    readiness,
    releases,
    rollouts,
    tokens,
)
from apps.api.views.capacity import limits, measurements, planner
from apps.api.views.policy import approvals, entries, identities

router = SimpleRouter(trailing_slash=False)
router.register("jobs", jobs.JobViewSet, "job")
router.register("hosts", fleet.HostViewSet, "host")
router.register("groups", fleet.GroupViewSet, "group")
router.register("leases", fleet.LeaseViewSet, "lease")
router.register("releases", releases.ReleaseViewSet, "release")
router.register("comparisons", rollouts.ComparisonViewSet, "comparison")
router.register("canaries", rollouts.CanaryViewSet, "canary")
router.register("promotions", rollouts.PromotionViewSet, "promotion")
router.register("measurements", measurements.MeasurementViewSet, "measurement")
router.register("limit-requests", limits.LimitRequestViewSet, "limit-request")
router.register("limits", limits.LimitViewSet, "limit")
router.register("reservations", limits.ReservationViewSet, "reservation")
router.register("breaches", limits.BreachViewSet, "breach")
router.register("readings", incidents.ReadingViewSet, "reading")
router.register("alerts", incidents.AlertViewSet, "alert")
router.register("incidents", incidents.IncidentViewSet, "incident")
router.register("events", events.EventViewSet, "event")
router.register("tokens", tokens.TokenViewSet, "token")
router.register("regions", entries.RegionViewSet, "region")
router.register("routes", entries.RouteViewSet, "route")
router.register("isolation-policies", entries.IsolationPolicyViewSet, "isolation-policy")
router.register("profiles", entries.ProfileViewSet, "profile")
router.register("approvals", approvals.ApprovalViewSet, "approval")
router.register("classes", entries.ClassViewSet, "class")
router.register("identities", identities.IdentityViewSet, "identity")
router.register("recurring-jobs", entries.RecurringJobViewSet, "recurring-job")
router.register("capacity/peaks", planner.PeakViewSet, "peak")
router.register("subscriptions", notifications.SubscriptionViewSet, "subscription")
router.register("deliveries", notifications.DeliveryViewSet, "delivery")
router.register("provider-groups", entries.ProviderGroupViewSet, "provider-group")
router.register("users", entries.UserViewSet, "user")

v1 = [
    path("screenshot", captures.ScreenshotView.as_view()),
    path("pdf", captures.PdfView.as_view()),
    path("content", captures.ContentView.as_view()),
    path("jobs/batch", bulk_jobs.BatchSubmitView.as_view()),
    path("jobs/retry", bulk_jobs.BulkRetryView.as_view()),
    path("status", incidents.StatusView.as_view()),
    path("readiness", readiness.ReadinessView.as_view()),
    path("classes/<str:name>/why", incidents.DiagnosisView.as_view()),
    path("capacity/plan", planner.PlanView.as_view()),
    path("capacity/autoscale", planner.AutoscaleView.as_view()),
    path("capacity/hosts/<str:name>/removal", planner.HostRemovalView.as_view()),
    path("webhook-secret", notifications.WebhookSecretView.as_view()),
    path("webhook-secret/previous", notifications.PreviousWebhookSecretView.as_view()),
    path("schema", SpectacularJSONAPIView.as_view(), name="schema"),
    path("docs", SpectacularSwaggerView.as_view(url_name="schema")),
    *router.urls,
]
urlpatterns = [
    path("api/v1/", include(v1)),
    path("healthz", health.healthz),
    path("readyz", health.readyz),
    path("metrics", incidents.MetricsView.as_view()),
]

handler404 = problems.not_found
handler500 = problems.server_error
