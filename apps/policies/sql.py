"""Hand-written SQL for the permission checks of every request, and fragments of the statements that admit and claim.

The functions take SQL expressions, never values. Each repeats an ORM definition, and a test compares the two.
"""

HAS_GRANT = """
    SELECT 1 FROM policies_grant WHERE user_id = %s AND role = %s AND workload_class_id IS NOT DISTINCT FROM %s
"""
HAS_ANY_ROLE = """
    SELECT 1 WHERE EXISTS (SELECT FROM policies_grant WHERE user_id = %(user)s)
        OR EXISTS (SELECT FROM policies_workloadclass WHERE owner_id = %(user)s)
"""
DEFAULT_RELEASE_ID = "(SELECT id FROM policies_release WHERE is_default)"


def active_release_id(class_id: str, region_id: str) -> str:
    """Return the SQL form of `Release.objects.active_id`."""
    return f"""coalesce(
        (SELECT release_id FROM policies_classrelease
         WHERE workload_class_id = {class_id} AND region_id = {region_id} AND state = 'active'),
        {DEFAULT_RELEASE_ID})"""


def approved_profile_ids(class_id: str, region_id: str, *release_ids: str) -> str:
    """Return SQL for an array of the profiles that `profile_approvals.in_force` has on any of the releases."""
    return f"""ARRAY(
        SELECT profile_id FROM policies_profileapproval
        WHERE workload_class_id = {class_id} AND region_id = {region_id}
          AND release_id IN ({", ".join(release_ids)}) AND ended_at IS NULL)"""


def access_has_expired(user_id: str) -> str:
    """Return the SQL form of `accounts.EXPIRED`."""
    return f"""EXISTS (
        SELECT FROM core_provideraccount WHERE user_id = {user_id} AND expires_at <= statement_timestamp())"""
