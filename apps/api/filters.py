"""The filters and the patterns of lookups that resources share."""

import django_filters as filters

NAME_REGEX = "[^/]+"
"""DRF's own pattern for a lookup stops at a dot."""
ID_REGEX = "[0-9]{1,18}"


def strict_boolean_filter(field: str, lookup: str, true: str, false: str) -> filters.Filter:
    """The stock boolean filter ignores what it cannot read, and would answer with everything."""
    choices = [("true", true), ("false", false)]
    return filters.TypedChoiceFilter(field, lookup, choices=choices, coerce=lambda text: text == "true")


class ClassFilters(filters.FilterSet):
    vars()["class"] = filters.CharFilter("workload_class__name")  # a keyword in Python


class ClassRegionReleaseFilters(ClassFilters):
    region = filters.CharFilter("region__name")
    release = filters.CharFilter("release__name")
