"""The hand-written SQL of the incidents app."""

# Not in the ORM, because `bulk_create(update_conflicts=True)` can only overwrite a value, not add to it.
ADD_TO_TOTALS = """
    INSERT INTO incidents_total (scope, subject, name, value, unread)
    SELECT *, value * %s
    FROM unnest(%s::text[], %s::text[], %s::text[], %s::float[]) AS increment (scope, subject, name, value)
    ON CONFLICT (scope, subject, name)
    DO UPDATE SET value = incidents_total.value + excluded.value, unread = incidents_total.unread + excluded.unread
"""
