"""Re-encrypt a column with the system's newest key. The callers take the locks that its writers take."""

from collections.abc import Iterator
from typing import Any, TypeVar

from django.db.models import BinaryField, Model, QuerySet, Value
from django.db.models.functions import Cast

from apps.core import encryption

M = TypeVar("M", bound=Model)


def compute_ciphertexts(rows: QuerySet[M], column: str, place: str = "") -> tuple[dict[Any, bytes], list[M]]:
    """Return the column's re-encrypted values by primary key, and the rows that no key decrypts. Nothing is saved."""
    # The values are bound to `place`, or else to an EncryptedJSONField's place, or else to each row's `seal_place`.
    place = place or getattr(rows.model._meta.get_field(column), "place", "")
    ciphertexts, undecryptable = {}, []
    # The cast returns the stored bytes, which an EncryptedJSONField would decrypt.
    annotated: QuerySet[Any] = rows.filter(**{f"{column}__isnull": False}).annotate(stored=Cast(column, BinaryField()))
    for row in annotated:
        try:
            ciphertexts[row.pk] = encryption.reencrypt(row.stored, place or row.seal_place)
        except encryption.CannotDecrypt:
            undecryptable.append(row)
    return ciphertexts, undecryptable


def reencrypt_column(rows: QuerySet[M], column: str) -> tuple[int, list[M]]:
    """Re-encrypt and save the column, one row per statement. Return the number saved, and the undecryptable rows."""
    ciphertexts, undecryptable = compute_ciphertexts(rows, column)
    # The filter skips a value that was erased meanwhile, as a delivery's URL is once it has been sent.
    not_erased = rows.model._default_manager.filter(**{f"{column}__isnull": False})
    updates = (not_erased.filter(pk=pk).update(**{column: Value(new)}) for pk, new in ciphertexts.items())
    return sum(updates), undecryptable


def iter_id_batches(rows: QuerySet[Any], size: int) -> Iterator[list[Any]]:
    """Yield the rows' primary keys in order, with one query for each batch."""
    remaining = all_ids = rows.order_by("pk").values_list("pk", flat=True)
    while ids := list(remaining[:size]):
        yield ids
        remaining = all_ids.filter(pk__gt=ids[-1])
