"""The implementation of `loadline submit`. Only `local_client` needs Django set up."""
