from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0007_rename_is_proof")]

    operations = [
        migrations.AddField(
            model_name="attempt",
            name="warm",
            field=models.BooleanField(
                db_default=False,
                default=False,
                help_text="Its context had served an earlier job. Set when the attempt ends.",
            ),
        ),
        migrations.AddField(model_name="job", name="trial_reuse", field=models.JSONField(blank=True, null=True)),
    ]
