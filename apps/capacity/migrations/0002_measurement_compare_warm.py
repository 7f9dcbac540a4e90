from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("capacity", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="measurement",
            name="compare_warm",
            field=models.BooleanField(default=False, help_text="It also measures what warm contexts would gain."),
        ),
    ]
