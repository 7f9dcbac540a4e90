from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("policies", "0002_encrypt_jobs_in_policy"),
    ]

    operations = [
        migrations.AddField(
            model_name="profile",
            name="mobile",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="profile",
            name="touch",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="route",
            name="trusted_cas",
            field=models.TextField(blank=True, help_text="Certificates in PEM format."),
        ),
    ]
