from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0005_recurringjob_run_as")]

    operations = [
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("state", "succeeded"), models.Q(("warnings", []), _negated=True)),
                fields=["created_at"],
                name="job_newest_with_warnings",
            ),
        ),
    ]
