"""Query filters and URL lookup patterns that several resources share."""

import django_filters as filters

NAME_REGEX = "[^/]+"
"""DRF's default lookup pattern stops at a dot, which names may contain."""
ID_REGEX = "[0-9]{1,18}"


def strict_boolean_filter(field: str, lookup: str, true: str, false: str) -> filters.Filter:
    """Return a filter that rejects anything but `true` and `false`. BooleanFilter ignores invalid values."""
    choices = [("true", true), ("false", false)]
    return filters.TypedChoiceFilter(field, lookup, choices=choices, coerce=lambda text: text == "true")


class ClassFilters(filters.FilterSet):
    vars()["class"] = filters.CharFilter("workload_class__name")  # a keyword in Python


class ClassRegionReleaseFilters(ClassFilters):
    region = filters.CharFilter("region__name")
    release = filters.CharFilter("release__name")
