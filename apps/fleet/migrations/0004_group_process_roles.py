from django.db import migrations, models

_HELP_TEXT = "The role of each of `processes`: worker, driver or browser."


class Migration(migrations.Migration):
    dependencies = [("fleet", "0003_longer_zone")]

    operations = [
        migrations.AddField(
            model_name="group",
            name="process_roles",
            # For existing rows. 0.1.0 recorded the worker, and then added the other two in this order.
            field=models.JSONField(default=["worker", "driver", "browser"], help_text=_HELP_TEXT),
            preserve_default=False,
        ),
        migrations.AlterField(
            model_name="group", name="process_roles", field=models.JSONField(default=list, help_text=_HELP_TEXT)
        ),
    ]
