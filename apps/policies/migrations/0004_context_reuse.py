from typing import Any

from django.db import migrations, models


def create_warm_policy(apps: Any, schema_editor: Any) -> None:
    """Add `warm` to an existing system, unless a user has a policy of that name. `bootstrap` adds it to a new one."""
    policies = apps.get_model("policies", "IsolationPolicy").objects
    if policies.exists():
        reuse = {"max_jobs": 200, "max_age_s": 600, "max_memory_mb": 256}
        policies.get_or_create(name="warm", defaults={"boundary": "context", "reuse": reuse})


class Migration(migrations.Migration):
    dependencies = [
        ("policies", "0003_trusted_cas_and_mobile_profiles"),
    ]

    operations = [
        migrations.AddField(
            model_name="isolationpolicy",
            name="reuse",
            field=models.JSONField(
                blank=True, help_text="The limits of a warm context. Null if none is reused.", null=True
            ),
        ),
        migrations.RunPython(create_warm_policy, migrations.RunPython.noop),
    ]
