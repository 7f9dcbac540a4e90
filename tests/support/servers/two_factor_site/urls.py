import csv

from django.contrib.auth.views import LoginView
from django.shortcuts import render
from django.urls import path
from django_otp.decorators import otp_required
from django_otp.forms import OTPAuthenticationForm


@otp_required
def orders(request):
    if not (file := request.FILES.get("orders")):
        return render(request, "upload.html")
    rows = list(csv.reader(file.read().decode().splitlines()))
    certificate = request.headers.get("Client-Subject")
    return render(request, "report.html", {"name": file.name, "rows": rows, "certificate": certificate})


urlpatterns = [
    path("login/", LoginView.as_view(authentication_form=OTPAuthenticationForm, template_name="login.html")),
    path("", orders),
]
