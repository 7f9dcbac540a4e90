import csv

from django.contrib.auth.decorators import login_required
from django.contrib.auth.views import LoginView
from django.shortcuts import render
from django.urls import path
from django_otp.decorators import otp_required
from django_otp.views import LoginView as CodeView


@login_required
@otp_required(login_url="/code/")
def orders(request):
    if not (file := request.FILES.get("orders")):
        return render(request, "upload.html")
    rows = list(csv.reader(file.read().decode().splitlines()))
    certificate = request.headers.get("Client-Subject")
    return render(request, "report.html", {"name": file.name, "rows": rows, "certificate": certificate})


urlpatterns = [
    path("login/", LoginView.as_view(template_name="login.html")),
    path("code/", CodeView.as_view(template_name="login.html", next_page="/")),
    path("", orders),
]
