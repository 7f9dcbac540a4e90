from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0006_index_jobs_with_warnings")]

    operations = [
        migrations.RenameField(model_name="job", old_name="is_proof", new_name="is_startup_check"),
        migrations.AlterField(
            model_name="job",
            name="is_startup_check",
            field=models.BooleanField(default=False, help_text="A host runs this job before it takes others."),
        ),
    ]
